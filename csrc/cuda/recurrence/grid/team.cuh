// A team of many blocks in a cooperative grid, for heads whose weights need many SMs.
//
// Operands go through L2, behind a barrier of the whole team. The warps' partial sums then meet in
// shared memory, where each thread adds up those of its own row and features.
#pragma once

#include "cuda/recurrence/grid/barrier.cuh"
#include "cuda/recurrence/place.cuh"
#include "cuda/recurrence/weights.cuh"

namespace lswm {

constexpr int kTilesAcross = kSeats / 8;
// Four loads in flight hide most of L2's latency. The compiler adds more where it has registers.
constexpr int kChunksInFlight = 4 / kTilesAcross;
constexpr int kThreadsPerSeat = kBlockFeatures / kFeatures;
static_assert(THREADS == kBlockThreads && kSeats * kThreadsPerSeat <= THREADS);

// sums += weights · operands, for one chunk: two tiles, and 16 bytes of operand a lane.
LSWM_DEVICE void multiply_chunk(float (&sums)[4], const Tile (&tiles)[2], Vector<u32, 4> operand) {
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
  struct alignas(16) Shared {
    float partial_sums[kWarps][kSeats * kBlockFeatures];  // by seat, then feature; swizzled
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
        shared_(shared),
        weights_(workspace, place.head, blockIdx.x % kTeamBlocks * THREADS + threadIdx.x),
        barrier_(workspace, job),
        operands_(static_cast<Operand*>(workspace.extra) + index() * kMatrices),
        last_seat_(sizes.rows_per_job - 1) {}

  template <Phase kPhase>
  LSWM_DEVICE void send(const Sent<kPhase>& operands) {
    using Values = Packed<Element, kFeatures>;
    const u32 chunk = u32(place.feature) / kChunkFeatures,
              within = u32(place.feature) % kChunkFeatures;
#pragma unroll
    for (int i = 0; i < kOperandsIn<kPhase>; ++i) {
      float values[kFeatures];
      LSWM_EACH_FEATURE(j) values[j] = operands[j][i];
      Element* to = &operands_[kFirstPosition<kPhase> + i][chunk][place.seat][within];
      store_global_if(place.has_row, reinterpret_cast<Values*>(to), Values::from(values));
    }
    barrier_.arrive();  // its __syncthreads also ends the reading of the last partial sums
  }

  template <Phase kPhase>
  LSWM_DEVICE void multiply(int step, Products& products) {
    constexpr Phase kFirst = kBackward ? kOutputPhase : kCellPhase;
    barrier_.wait(2 * u32(step) + (kPhase != kFirst));
    float sums[kTilesDown][kTilesAcross][4] = {};
    multiply_share<kPhase>(sums);

    // This adds zero. The compiler cannot know that, and so keeps no addresses from step to step.
    store_partial_sums(sums, threadIdx.x + u32(step) * (last_seat_ / kSeats));
    __syncthreads();  // every warp's partial sums are in place

    constexpr int kParts = Share<kPhase>::kParts;
    const u32 seat = u32(place.seat) % kSeats, feature = u32(place.feature) % kBlockFeatures;
    const u32 own = (seat * kBlockFeatures + feature) ^ swizzle(seat / 2 % 4);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      using Part = Vector<float, kFeatures>;
      const Part part =
          load_shared(reinterpret_cast<const Part*>(shared_.partial_sums[warp] + own));
      LSWM_EACH_FEATURE(j) {
        float& product = products[j][matrix_at(kFirstPosition<kPhase> + warp / kParts)];
        product = warp % kParts ? product + part.at[j] : part.at[j];
      }
    }
  }

  LSWM_DEVICE void finish(int) {}

 private:
  // In global memory, so that the chunk of eight seats that a warp loads is contiguous.
  using Operand = Element[kChunks][kSeats][kChunkFeatures];

  LSWM_DEVICE static u32 index() { return blockIdx.x / kTeamBlocks; }

  template <Phase kPhase>
  LSWM_DEVICE void multiply_share(float (&sums)[kTilesDown][kTilesAcross][4]) const {
    const Share<kPhase> share;
    // In a job of under eight rows, the other columns repeat the last, which saves their traffic.
    // An mma never mixes its columns, so whatever an empty seat holds is harmless.
    const u32 seat = min(threadIdx.x % 32 / 4, last_seat_);
    const Operand& operand =
        operands_[kFirstPosition<kPhase> + min(share.matrix, kOperandsIn<kPhase> - 1)];
    const auto* first = reinterpret_cast<const Vector<u32, 4>*>(operand[share.first_chunk][seat]);

    Vector<u32, 4> columns[share.kOwnChunks][kTilesAcross];
#pragma unroll
    for (int n = -kChunksInFlight; n < share.kOwnChunks; ++n) {
#pragma unroll
      for (int down = 0; n >= 0 && down < kTilesDown; ++down) {
        const Tile tiles[] = {weights_.tile(share.tile_index(n, 0, down)),
                              weights_.tile(share.tile_index(n, 1, down))};
#pragma unroll
        for (int across = 0; across < kTilesAcross; ++across) {
          multiply_chunk(sums[down][across], tiles, columns[n][across]);
        }
      }
      // Never true. A branch keeps the compiler from splitting many chunks at once, and spilling.
      if (kFp32 && n > 0 && n % 2 == 0 && last_seat_ == kSeats + n) __trap();
      const int next = n + kChunksInFlight;
#pragma unroll
      for (int across = 0; next < share.kOwnChunks && across < kTilesAcross; ++across) {
        columns[next][across] =
            load_from_l2(first + (next * kTilesAcross + across) * 32 + threadIdx.x % 4);
      }
    }
  }

  // A warp stores to four pairs of seats at once. This XOR sends each pair to banks of its own.
  LSWM_DEVICE static constexpr u32 swizzle(u32 pair) { return 8 * pair; }

  LSWM_DEVICE void store_partial_sums(const float (&sums)[kTilesDown][kTilesAcross][4],
                                      u32 thread) const {
    const u32 g = thread % 32 / 4, c = thread % 4;
    float* first = shared_.partial_sums[thread / 32] + 2 * c * kBlockFeatures + g;
#pragma unroll
    for (int i = 0; i < kTilesDown * kTilesAcross * 4; ++i) {
      const int down = i / 4 / kTilesAcross, across = i / 4 % kTilesAcross, corner = i % 4;
      const u32 offset = (8 * across + corner % 2) * kBlockFeatures + 16 * down + corner / 2 * 8;
      // In two terms, so that all the addresses are four registers plus constants.
      store_shared(first + (offset % 32 ^ swizzle(c)) + offset / 32 * 32,
                   sums[down][across][corner]);
    }
  }

  Shared& shared_;
  const Weights<kTiles, kTeamThreads> weights_;
  const GridBarrier barrier_;
  Operand* operands_;  // one for each position of `matrix_at`
  u32 last_seat_;
};

}  // namespace lswm
