// How a grid's operands travel: to L2, and from there straight into the registers of each warp.
//
// They lie as [teams, turns, positions of `matrix_at`, chunks, seats, features of a chunk], so what
// a warp loads at once is contiguous.
#pragma once

#include "cuda/recurrence/grid/tiles.cuh"
#include "cuda/recurrence/place.cuh"

namespace lswm {

constexpr int kTilesAcross = kSeats / 8;

// A lane's part of one chunk of eight seats.
using Columns = Vector<u32, 4>;

class OperandTraffic {
 public:
  LSWM_DEVICE OperandTraffic(const Workspace& workspace, const Sizes& sizes, const Place& place,
                             u32 team)
      : data_(static_cast<Element*>(workspace.extra)), turns_(turns_of(sizes)) {
    const u32 first = team * turns_ * kPerTurn, lane = threadIdx.x % 32;
    // In a turn of under eight rows, the other columns repeat the last, which saves their traffic.
    // An mma never mixes its columns, so whatever an empty seat holds is harmless.
    const u32 seat = min(lane / 4, u32(sizes.rows_per_turn) - 1);
    const u32 own = first + index_of(seat, lane % 4 * kChunkFeatures / 4);
    // These are needed right after a barrier, where there is no time to compute them.
    own_loads_[kCellPhase] = held_in_register(own + warps_first_chunk<kCellPhase>());
    own_loads_[kOutputPhase] = held_in_register(own + warps_first_chunk<kOutputPhase>());
    own_stores_ = held_in_register(first + index_of(place.seat, place.feature));
  }

  template <Phase kPhase>
  LSWM_DEVICE void store_if(bool wanted, int turn, const Sent<kPhase>& operands) const {
    using Values = Packed<Element, kFeatures>;
    Element* first = data_ + (own_stores_ + turn * kPerTurn);
#pragma unroll
    for (int i = 0; i < kOperandsIn<kPhase>; ++i) {
      float values[kFeatures];
      LSWM_EACH_FEATURE(j) values[j] = operands[j][i];
      auto* to = reinterpret_cast<Values*>(first + (kFirstPosition<kPhase> + i) * kPerOperand);
      store_global_if(wanted, to, Values::from(values));
    }
  }

  // A warp's loads run a fixed number ahead of its products. This starts those of the first turn.
  template <Phase kPhase>
  LSWM_DEVICE void start_loads() {
#pragma unroll
    for (int i = 0; i < kInFlight<kPhase>; ++i)
      loaded_[i] = load_from_l2_if(true, first_load<kPhase>(0) + 32 * i);
  }

  LSWM_DEVICE Columns operator[](int i) const { return loaded_[i]; }

  // Once load i has been used, starts a later one. The last of a turn make room for the first of
  // the next, which arrive while the cell is computed.
  template <Phase kPhase>
  LSWM_DEVICE void replace(int turn, int i) {
    const Columns* first = first_load<kPhase>(turn);
    const int next = i + kInFlight<kPhase>, in_next_turn = next - kLoads<kPhase>;
    if (in_next_turn < 0) {
      loaded_[next] = load_from_l2_if(true, first + 32 * next);
    } else if (kTakesTurns) {
      first += kPerTurn * sizeof(Element) / sizeof(Columns);
      loaded_[in_next_turn] = load_from_l2_if(turn + 1 < turns_, first + 32 * in_next_turn);
    }
  }

 private:
  static constexpr u32 kPerOperand = kSeats * kWidth, kPerTurn = kMatrices * kPerOperand;
  template <Phase kPhase>
  static constexpr int kLoads = Share<kPhase>::kOwnChunks * kTilesAcross;
  template <Phase kPhase>
  static constexpr int kInFlight =
      LOADS_IN_FLIGHT < kLoads<kPhase> ? LOADS_IN_FLIGHT : kLoads<kPhase>;

  LSWM_DEVICE static u32 index_of(u32 seat, u32 feature) {
    return (feature / kChunkFeatures * kSeats + seat) * kChunkFeatures + feature % kChunkFeatures;
  }

  template <Phase kPhase>
  LSWM_DEVICE static u32 warps_first_chunk() {
    const Share<kPhase> share;
    const u32 position = kFirstPosition<kPhase> + min(share.matrix, kOperandsIn<kPhase> - 1);
    return position * kPerOperand + index_of(0, share.first_chunk * kChunkFeatures);
  }

  template <Phase kPhase>
  LSWM_DEVICE const Columns* first_load(int turn) const {
    return reinterpret_cast<const Columns*>(data_ + (own_loads_[kPhase] + turn * kPerTurn));
  }

  Element* data_;
  int turns_;
  u32 own_loads_[2], own_stores_;
  Columns loaded_[kLoads<kCellPhase>];  // only those in flight take registers
};

}  // namespace lswm
