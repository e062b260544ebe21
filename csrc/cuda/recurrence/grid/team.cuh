// A team of many blocks in a cooperative grid, for heads whose weights need many SMs.
//
// Operands go through L2, behind a barrier of the whole team. The warps' partial sums then meet in
// shared memory, where each thread adds up those of its own row and features.
#pragma once

#include "cuda/recurrence/grid/barrier.cuh"
#include "cuda/recurrence/grid/operands.cuh"
#include "cuda/recurrence/grid/partial_sums.cuh"
#include "cuda/recurrence/weights.cuh"

namespace lswm {

constexpr int kThreadsPerSeat = kBlockFeatures / kFeatures;
static_assert(THREADS == kBlockThreads && kSeats * kThreadsPerSeat <= THREADS);

// Whether `meanwhile` runs before the barrier's wait. Turns have one wait between them, and a
// backward with options has too few registers for that.
constexpr bool kWorksWhileWaiting = !kTakesTurns && !(kBackward && CONTROLLED);

// sums += weights · operands, for one chunk: two tiles, and 16 bytes of operand a lane.
LSWM_DEVICE void multiply_chunk(float (&sums)[4], const Tile (&tiles)[2], Columns operand) {
  if constexpr (!kFp32) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma<Element>(sums, tiles[half], operand.at[2 * half], operand.at[2 * half + 1]);
    }
  } else {
    // Three TF32 products give fp32's accuracy, if the long sum is made outside the tensor cores,
    // which truncate (Ootomo and Yokota, arXiv 2203.03341). The small terms go first.
    const Tf32Parts b(operand), a[] = {Tf32Parts(tiles[0]), Tf32Parts(tiles[1])};
    float fresh[4] = {};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const int half = i % 2;
      const u32* columns = (i / 2 == 0 ? b.low : b.high).at + 2 * half;
      mma<float>(fresh, i / 2 == 1 ? a[half].low : a[half].high, columns[0], columns[1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += fresh[i];
  }
}

class Team {
 public:
  struct Shared {
    PartialSums::Shared partial_sums;
  };

  const Place place;

  // The grid has no more blocks than can run at once, so a team may have several jobs.
  template <class Run>
  LSWM_DEVICE static void each_job(const Sizes& sizes, Run run) {
#pragma unroll 1
    for (u32 job = index(); job < u32(sizes.jobs); job += gridDim.x / kTeamBlocks) run(job);
  }

  LSWM_DEVICE Team(Shared& shared, const Workspace& workspace, const Sizes& sizes, u32 job)
      : place(
            sizes, job, threadIdx.x / kThreadsPerSeat,
            blockIdx.x % kTeamBlocks * kBlockFeatures + threadIdx.x % kThreadsPerSeat * kFeatures),
        weights_(workspace, place.head, blockIdx.x % kTeamBlocks * THREADS + threadIdx.x),
        barrier_(workspace, job),
        operands_(workspace, sizes, place, index()),
        partial_sums_(shared.partial_sums, place),
        sizes_(sizes) {}

  template <Phase kPhase>
  LSWM_DEVICE void send(int turn, const Sent<kPhase>& operands) {
    operands_.store_if<kPhase>(place.has_row(turn), turn, operands);
    // Its __syncthreads also ends the reading of this turn's partial sums.
    barrier_.arrive_if(turn + 1 == turns_of(sizes_));
  }

  template <Phase kPhase>
  LSWM_DEVICE void begin_phase(int step) {
    if (!kWorksWhileWaiting) receive<kPhase>(step);
  }

  template <Phase kPhase, class Meanwhile>
  LSWM_DEVICE void multiply(Moment now, Products& products, Meanwhile meanwhile) {
    using Share = Share<kPhase>;
    if (kWorksWhileWaiting) {
      meanwhile();
      receive<kPhase>(now.step);
    }
    WarpSums sums = {};
#pragma unroll
    for (int n = 0; n < Share::kOwnChunks; ++n) {
      // While the first operands arrive; with turns, once what was parked has.
      if (!kWorksWhileWaiting && n == (kTakesTurns ? Share::kOwnChunks / 2 : 0)) meanwhile();
#pragma unroll
      for (int down = 0; down < kTilesDown; ++down) {
        const Tile tiles[] = {weights_.tile(Share::tile_index(n, 0, down)),
                              weights_.tile(Share::tile_index(n, 1, down))};
#pragma unroll
        for (int across = 0; across < kTilesAcross; ++across) {
          multiply_chunk(sums[down][across], tiles, operands_[n * kTilesAcross + across]);
        }
      }
#pragma unroll
      for (int across = 0; across < kTilesAcross; ++across) {
        operands_.replace<kPhase>(now.turn, n * kTilesAcross + across);
      }
      // Never true. A branch keeps the compiler from splitting many chunks at once, and spilling.
      if (kFp32 && n % 2 && int(sizes_.turns) == -n) __trap();
    }
    partial_sums_.store(sums);
    __syncthreads();  // every warp's partial sums are in place
    partial_sums_.add_up<kPhase>(products);
  }

  LSWM_DEVICE void finish(int) {}

 private:
  LSWM_DEVICE static u32 index() { return blockIdx.x / kTeamBlocks; }

  template <Phase kPhase>
  LSWM_DEVICE void receive(int step) {
    constexpr Phase kFirst = kBackward ? kOutputPhase : kCellPhase;
    barrier_.wait(2 * u32(step) + (kPhase != kFirst));
    operands_.start_loads<kPhase>();
  }

  const Weights<kTiles, kTeamThreads> weights_;
  const GridBarrier barrier_;
  OperandTraffic operands_;
  const PartialSums partial_sums_;
  const Sizes& sizes_;
};

}  // namespace lswm
