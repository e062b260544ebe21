// How a warp loads its share of the operands from the ring, straight into registers.
#pragma once

#include "cuda/recurrence/grid/ring.cuh"

namespace lswm {

constexpr int kTilesAcross = kSeats / 8;

// A lane's part of one chunk of eight seats.
using Columns = Vector<u32, 4>;

class OperandLoads {
 public:
  LSWM_DEVICE explicit OperandLoads(const Sizes& sizes) {
    // In a turn of under eight rows, the other columns repeat the last, which saves their traffic.
    const u32 lane = threadIdx.x % 32, seat = min(lane / 4, u32(sizes.rows_per_turn) - 1);
    const u32 own = teams_first_word(sizes) + word_of(seat, lane % 4 * kChunkFeatures / 4);
    // These are needed right after a wait, where there is no time to compute them.
    own_words_[kCellPhase] = held_in_register(own + warps_first_word<kCellPhase>());
    own_words_[kOutputPhase] = held_in_register(own + warps_first_word<kOutputPhase>());
  }

  // Where a warp's loads for this turn begin, and those for the next.
  struct Sources {
    const u32 *own, *next;
  };

  template <Phase kPhase>
  LSWM_DEVICE const u32* source(const Ring& ring) const {
    const u32 index = ring.index_of(own_words_[kPhase]);
    return ring.at(kTakesTurns ? index : held_in_register(index));
  }

  template <Phase kPhase>
  LSWM_DEVICE const u32* next_source(const Ring& ring, bool last_turn, u32 zero) const {
    const u32 same = own_words_[kPhase], other = own_words_[!kPhase];
    return ring.at(ring.index_of((last_turn ? other : same) + zero, 1));
  }

  // A warp's loads run a fixed number ahead of its products. With turns, the first kEarly of them
  // start during the turn before, and arrive while the cell is computed.
  LSWM_DEVICE void start_early(const u32* source) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) load(i, source);
  }

  template <Phase kPhase>
  LSWM_DEVICE void start(const u32* source) {
#pragma unroll
    for (int i = kEarly; i < kInFlight<kPhase>; ++i) load(i, source);
  }

  // Some of its words may be empty.
  LSWM_DEVICE Columns operator[](int i) const { return loaded_[i]; }

  // Once load i has been used, starts a later one.
  template <Phase kPhase>
  LSWM_DEVICE void replace(int i, Sources sources) {
    const int next = i + kInFlight<kPhase>, in_next_turn = next - kLoads<kPhase>;
    if (in_next_turn < 0) {
      load(next, sources.own);
    } else if (in_next_turn < kEarly) {
      load(in_next_turn, sources.next);
    }
  }

  // Load i, with none of its words empty.
  LSWM_DEVICE static Columns await(int i, const u32* source) {
    const u32* from = source + i * kLoadWords;
    Columns columns = load_relaxed(reinterpret_cast<const Columns*>(from));
#pragma unroll
    for (int k = 0; k < 4; ++k) columns.at[k] = await_word(from + k, columns.at[k]);
    return columns;
  }

 private:
  static constexpr u32 kLoadWords = 8 * kChunkWords;
  template <Phase kPhase>
  static constexpr int kLoads = Share<kPhase>::kOwnChunks * kTilesAcross;
  template <Phase kPhase>
  static constexpr int kInFlight =
      LOADS_IN_FLIGHT < kLoads<kPhase> ? LOADS_IN_FLIGHT : kLoads<kPhase>;
  static constexpr int kEarly = kTakesTurns ? kInFlight<kOutputPhase> : 0;

  template <Phase kPhase>
  LSWM_DEVICE static u32 warps_first_word() {
    const Share<kPhase> share;
    const u32 operand = min(share.matrix, kOperandsIn<kPhase> - 1);
    return operand * kOperandWords + word_of(0, share.first_chunk * kChunkFeatures);
  }

  LSWM_DEVICE void load(int i, const u32* first) {
    loaded_[i] = load_relaxed(reinterpret_cast<const Columns*>(first + i * kLoadWords));
  }

  u32 own_words_[2];
  Columns loaded_[kLoads<kCellPhase>];  // only those in flight take registers
};

}  // namespace lswm
