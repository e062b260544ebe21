// How a warp loads its share of the operands from the ring, straight into registers.
#pragma once

#include "cuda/recurrence/grid/ring.cuh"

namespace lswm {

constexpr int kTilesAcross = kSeats / 8;
// With TF32, the blocks whose features make up a chunk, each with scales of its own.
constexpr int kScalesPerChunk = kTf32 ? kChunkFeatures / kBlockFeatures : 1;

// A lane's part of one chunk of eight seats.
using Columns = Vector<u32, 4>;

// What a lane multiplies a chunk's tiles by, for eight seats.
struct Factors {
  Columns columns;
  float scales[kScalesPerChunk][2];  // with TF32, of the two seats whose sums the lane holds
};

// Where a lane's loads for one turn begin.
struct Source {
  const u32 *columns, *scales;
};

class OperandLoads {
 public:
  LSWM_DEVICE explicit OperandLoads(const Sizes& sizes) : sizes_(sizes) {
    find_first_words<kCellPhase>();
    find_first_words<kOutputPhase>();
  }

  // Its address is needed right after a wait, where there is no time to compute it.
  template <Phase kPhase>
  LSWM_DEVICE Source source(const Ring& ring) const {
    const u32 index = ring.index_of(own_words_[kPhase]);
    return {ring.at(kTakesTurns ? index : held_in_register(index)),
            ring.at(ring.index_of(own_scales_[kPhase]))};
  }

  template <Phase kPhase>
  LSWM_DEVICE Source next_source(const Ring& ring, bool last_turn, u32 zero) const {
    const auto next = [&](u32 same, u32 other) {
      return ring.at(ring.index_of((last_turn ? other : same) + zero, 1));
    };
    return {next(own_words_[kPhase], own_words_[!kPhase]),
            next(own_scales_[kPhase], own_scales_[!kPhase])};
  }

  // A warp's loads run a fixed number ahead of its products. With turns, the first kEarly of them
  // start during the turn before, and arrive while the cell is computed.
  LSWM_DEVICE void start_early(Source source) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) load(i, source);
  }

  template <Phase kPhase>
  LSWM_DEVICE void start(Source source) {
#pragma unroll
    for (int i = kEarly; i < kInFlight<kPhase>; ++i) load(i, source);
  }

  // For each load in order. Some of its words may be empty.
  LSWM_DEVICE Factors take(int i) {
    Factors factors{loaded_[i]};
    if constexpr (kTf32) {
      if (i % kLoadsPerScales == 0) scales_ = loaded_scales_[i / kLoadsPerScales];
#pragma unroll
      for (int k = 0; k < 2 * kScalesPerChunk; ++k) {
        const u32 lane = block_of(i % kLoadsPerScales, k / 2) * kSeats + summed_seat(i, k % 2);
        factors.scales[k / 2][k % 2] = __uint_as_float(__shfl_sync(~0u, scales_, lane));
      }
    }
    return factors;
  }

  // Once load i has been taken, starts a later one.
  template <Phase kPhase>
  LSWM_DEVICE void replace(int i, Source own, Source next_turns) {
    const int next = i + kInFlight<kPhase>, in_next_turn = next - kLoads<kPhase>;
    if (in_next_turn < 0) {
      load(next, own);
    } else if (in_next_turn < kEarly) {
      load(in_next_turn, next_turns);
    }
  }

  // Load i anew, with none of its words empty.
  template <Phase kPhase>
  LSWM_DEVICE Factors await(int i, const Ring& ring, u32 zero) const {
    const u32* from = ring.at(ring.index_of(own_words_[kPhase] + i * kLoadWords));
    Factors factors{load_relaxed(reinterpret_cast<const Columns*>(from))};
#pragma unroll
    for (int k = 0; k < 4; ++k) factors.columns.at[k] = await_word(from + k, factors.columns.at[k]);
#pragma unroll
    for (int k = 0; k < 2 * kScalesPerChunk * kTf32; ++k) {
      const u32 word = scale_word<kPhase>(block_of(i, k / 2), summed_seat(i, k % 2) + zero);
      factors.scales[k / 2][k % 2] =
          __uint_as_float(await_word(ring.at(ring.index_of(word)), kEmptyWord));
    }
    return factors;
  }

 private:
  static constexpr u32 kLoadWords = 8 * kChunkWords;
  static constexpr int kLoadsPerScales = 4 / kScalesPerChunk;  // that a word from each lane serves
  template <Phase kPhase>
  static constexpr int kLoads = Share<kPhase>::kOwnChunks * kTilesAcross;
  template <Phase kPhase>
  static constexpr int kInFlight =
      LOADS_IN_FLIGHT < kLoads<kPhase> ? LOADS_IN_FLIGHT : kLoads<kPhase>;
  static constexpr int kEarly = kTakesTurns ? kInFlight<kOutputPhase> : 0;

  // In a turn of under eight rows, the other columns repeat the last, which saves their traffic.
  LSWM_DEVICE u32 read_for(u32 seat) const {
    return seat / 8 * 8 + min(seat % 8, u32(sizes_.rows_per_turn) - 1);
  }

  template <Phase kPhase>
  LSWM_DEVICE static u32 operand() {
    return min(Share<kPhase>().matrix, kOperandsIn<kPhase> - 1);
  }

  // Blocks count from the first of the warp's share.
  LSWM_DEVICE static u32 block_of(u32 load, u32 within_chunk) {
    return load / kTilesAcross * kScalesPerChunk + within_chunk;
  }
  LSWM_DEVICE static u32 summed_seat(u32 load, u32 which) {
    return load % kTilesAcross * 8 + threadIdx.x % 4 * 2 + which;
  }
  template <Phase kPhase>
  LSWM_DEVICE u32 scale_word(u32 block, u32 seat) const {
    const u32 first = Share<kPhase>().first_chunk * kScalesPerChunk;
    return teams_first_word(sizes_) +
           scale_word_of(operand<kPhase>(), first + block, read_for(seat));
  }

  template <Phase kPhase>
  LSWM_DEVICE void find_first_words() {
    const u32 lane = threadIdx.x % 32, feature = Share<kPhase>().first_chunk * kChunkFeatures;
    const u32 word = word_of(read_for(lane / 4), feature) + lane % 4 * 4;
    own_words_[kPhase] =
        held_in_register(teams_first_word(sizes_) + operand<kPhase>() * kOperandWords + word);
    own_scales_[kPhase] =
        kTf32 ? held_in_register(scale_word<kPhase>(lane / kSeats, lane % kSeats)) : 0;
  }

  LSWM_DEVICE void load(int i, Source source) {
    if (kTf32 && i % kLoadsPerScales == 0) {
      loaded_scales_[i / kLoadsPerScales] =
          load_relaxed_if(true, source.scales + i / kLoadsPerScales * 32);
    }
    loaded_[i] = load_relaxed(reinterpret_cast<const Columns*>(source.columns + i * kLoadWords));
  }

  const Sizes& sizes_;
  u32 own_words_[2], own_scales_[2];
  // Only those in flight take registers.
  Columns loaded_[kLoads<kCellPhase>];
  u32 loaded_scales_[kLoads<kCellPhase>], scales_;
};

}  // namespace lswm
