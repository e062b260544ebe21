// Where the warps of a grid's block meet. Each has a part of one matrix's sums for every seat and
// feature, and each thread needs all matrices' sums for its own.
#pragma once

#include "cuda/recurrence/grid/operands.cuh"

namespace lswm {

// As `mma` leaves them.
using WarpSums = float[kTilesDown][kTilesAcross][4];

class PartialSums {
  static constexpr int kPerWarp = kSeats * kBlockFeatures;  // by seat, then feature; swizzled

 public:
  struct alignas(16) Shared {
    float sums[kWarps * kPerWarp];
  };

  LSWM_DEVICE PartialSums(Shared& shared, const Place& place) : shared_(shared) {
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    first_stored_ = held_in_register(warp * kPerWarp + index_of(2 * c, g));
    first_loaded_ =
        held_in_register(index_of(u32(place.seat) % kSeats, u32(place.feature) % kBlockFeatures));
  }

  LSWM_DEVICE void store(const WarpSums& sums) const {
#pragma unroll
    for (int i = 0; i < kTilesDown * kTilesAcross * 4; ++i) {
      const int down = i / 4 / kTilesAcross, across = i / 4 % kTilesAcross, corner = i % 4;
      const int seat = 8 * across + corner % 2, feature = 16 * down + corner / 2 * 8;
      const u32 offset = seat * kBlockFeatures + feature;
      // In two terms, so that all the addresses are four registers plus constants.
      float* to = shared_.sums + (first_stored_ ^ offset % 32) + offset / 32 * 32;
      store_shared(to, sums[down][across][corner]);
    }
  }

  template <Phase kPhase>
  LSWM_DEVICE void add_up(Products& products) const {
    constexpr int kParts = Share<kPhase>::kParts;
    using Part = Vector<float, kFeatures>;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float* own = shared_.sums + first_loaded_ + warp * kPerWarp;
      const Part part = load_shared(reinterpret_cast<const Part*>(own));
      LSWM_EACH_FEATURE(j) {
        float& product = products[j][matrix_at(kFirstPosition<kPhase> + warp / kParts)];
        product = warp % kParts ? product + part.at[j] : part.at[j];
      }
    }
  }

 private:
  // A warp stores to four pairs of seats at once. The XOR sends each pair to banks of its own.
  LSWM_DEVICE static u32 index_of(u32 seat, u32 feature) {
    return (seat * kBlockFeatures + feature) ^ seat / 2 % 4 * 8;
  }

  Shared& shared_;
  u32 first_stored_, first_loaded_;
};

}  // namespace lswm
