// A barrier for the blocks of one team, in two halves so that other work can lie between them.
//
// It needs a cooperative launch, which runs all blocks at once. A store before one block's arrival
// is ordered before a load after any block's `wait` by this chain:
//
//   store → __syncthreads → thread 0's release add → thread 0's acquire load → __syncthreads → load
//
// The acquire may read a later block's add. It still synchronises with each earlier one, since the
// adds are atomic read-modify-writes of one counter (PTX manual, "Observation order").
#pragma once

#include "cuda/recurrence/grid/tiles.cuh"

namespace lswm {

class GridBarrier {
 public:
  static constexpr int kCounterStride = 32;  // words: each job's counter has its own cache line

  LSWM_DEVICE GridBarrier(const Workspace& workspace, u32 job)
      : counter_(workspace.counters + u64{job} * kCounterStride) {}

  // The block's threads meet in any case.
  LSWM_DEVICE void arrive_if(bool wanted) const {
    __syncthreads();
    add_one_and_release_if(wanted && threadIdx.x == 0, counter_);
  }

  // For the arrivals of `round`, counted from 0. No block arrives for the next round before it has
  // waited for this one, so the count cannot be reached while a block is missing.
  LSWM_DEVICE void wait(u32 round) const {
    if (threadIdx.x == 0) await_count(counter_, (round + 1) * kTeamBlocks);
    __syncthreads();
  }

 private:
  u32* counter_;
};

}  // namespace lswm
