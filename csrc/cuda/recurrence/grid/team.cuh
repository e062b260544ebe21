// A team of many blocks in a cooperative grid, for heads whose weights need many SMs.
//
// Operands go through L2; see ring.cuh. The warps' partial sums then meet in shared memory, where
// each thread adds up those of its own row and features.
//
// A warp multiplies what it loads without looking at it. An empty word is a NaN, which spreads to
// every sum of its seat, even through a weight of zero. So sums without a NaN prove that all words
// had arrived. Otherwise the warp multiplies again, in the same order, and waits for each word.
// This assumes that `mma` gives NaN for a NaN times 0, as IEEE 754 does, and that fp32 arithmetic
// gives quiet NaNs. The PTX manual spells out neither.
#pragma once

#include "cuda/recurrence/grid/operands.cuh"
#include "cuda/recurrence/grid/partial_sums.cuh"
#include "cuda/recurrence/weights.cuh"

namespace lswm {

constexpr int kThreadsPerSeat = kBlockFeatures / kFeatures;
static_assert(THREADS == kBlockThreads && kSeats * kThreadsPerSeat <= THREADS);

// Whether `meanwhile` runs before the wait for the operands. Turns seldom wait, and a
// backward with options has too few registers for that.
constexpr bool kWorksWhileWaiting = !kTakesTurns && !(kBackward && CONTROLLED);

// sums += weights · operands, for one chunk: two tiles, and 16 bytes of operand a lane.
LSWM_DEVICE void multiply_chunk(float (&sums)[4], const Tile (&tiles)[2], const Factors& factors) {
  const Columns& operand = factors.columns;
  const auto multiply_half = [&](float (&to)[4], int half) {
    mma<Operand>(to, tiles[half], operand.at[2 * half], operand.at[2 * half + 1]);
  };
  if constexpr (kTf32) {
#pragma unroll
    for (int block = 0; block < kScalesPerChunk; ++block) {
      float scaled[4] = {};
      multiply_half(scaled, block);
      if (kScalesPerChunk == 1) multiply_half(scaled, 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += scaled[i] * factors.scales[block][i % 2];
    }
  } else if constexpr (!kFp32) {
    multiply_half(sums, 0), multiply_half(sums, 1);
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

  // A grid has no more blocks than can run at once, so further jobs get launches of their own.
  LSWM_DEVICE static u32 job(const Sizes& sizes) {
    return sizes.first_job + blockIdx.x / kTeamBlocks;
  }

  LSWM_DEVICE Team(Shared& shared, const Workspace& workspace, const Sizes& sizes)
      : place(
            sizes, job(sizes), threadIdx.x / kThreadsPerSeat,
            blockIdx.x % kTeamBlocks * kBlockFeatures + threadIdx.x % kThreadsPerSeat * kFeatures),
        weights_(workspace, place.head, thread()),
        ring_(workspace, sizes, place),
        operands_(sizes),
        partial_sums_(shared.partial_sums, place),
        workspace_(workspace),
        sizes_(sizes) {
    if constexpr (kTf32) {
      const float* scales = weight_scales(workspace, place.head, blockIdx.x % kTeamBlocks);
      weight_scale_ = load_global(scales + threadIdx.x % (2 * kTilesDown));
    }
  }

  template <Phase kPhase>
  LSWM_DEVICE void send(const Sent<kPhase>& operands) {
    ring_.send<kPhase>(operands);
  }

  // Each turn waits for the next one's operands, since it starts to load them.
  LSWM_DEVICE void start() {
    if constexpr (kTakesTurns) {
      ring_.await_senders(0);
      operands_.start_early(operands_.source<kFirstPhase>(ring_));
      glanced_ = ring_.glance(1);
    }
  }

  LSWM_DEVICE void begin_step() { ring_.begin_step(); }

  template <Phase kPhase, class Carried, class Meanwhile>
  LSWM_DEVICE void multiply(Moment now, const Carried& carried, Products& products,
                            Meanwhile meanwhile) {
    using Share = Share<kPhase>;
    if (kWorksWhileWaiting) meanwhile();
    const Source source = operands_.source<kPhase>(ring_);
    if constexpr (kTakesTurns) {
      ring_.await_senders(1, glanced_);
    } else {
      ring_.await_senders(0);
    }
    operands_.start<kPhase>(source);
    // The next turn's loads are made to wait for what was parked. ptxas would give both one
    // scoreboard, and the cell would then wait for operands that it does not need.
    const u32 zero = carried.digest() & u32(sizes_.turns >> 32);
    const Source next =
        operands_.next_source<kPhase>(ring_, now.turn + 1 == turns_of(sizes_), zero);
    WarpSums sums = {};
#pragma unroll
    for (int n = 0; n < Share::kOwnChunks; ++n) {
      // While the first operands arrive; with turns, once what was parked has.
      if (!kWorksWhileWaiting && n == (kTakesTurns ? Share::kOwnChunks / 2 : 0)) meanwhile();
      add_chunk<kPhase>(
          sums, n, [&](int i) { return weights_.tile(i); },
          [&](int i) { return operands_.take(i); });
#pragma unroll
      for (int across = 0; across < kTilesAcross; ++across) {
        operands_.replace<kPhase>(n * kTilesAcross + across, source, next);
      }
      // Never true. A branch keeps the compiler from splitting many chunks at once, and spilling.
      if (kFp32 && n % 2 && int(sizes_.turns) == -n) __trap();
    }
    if (kTakesTurns) glanced_ = ring_.glance(2);
    ring_.empty_last_steps_words<kPhase>();
    hand_over<kPhase>(sums);
    if (any_nan(sums)) multiply_again<kPhase>(now);
    __syncthreads();  // every warp's partial sums are in place
    partial_sums_.add_up<kPhase>(products);
  }

  LSWM_DEVICE void finish(int) {}

 private:
  using OwnWeights = Weights<kTiles, kTeamThreads>;

  LSWM_DEVICE static u32 thread() { return blockIdx.x % kTeamBlocks * THREADS + threadIdx.x; }

  // For the warp's n-th chunk. The two functions give its tiles and its loads by their indices.
  template <Phase kPhase, class TileAt, class LoadAt>
  LSWM_DEVICE static void add_chunk(WarpSums& sums, int n, TileAt tile_at, LoadAt load_at) {
    Factors columns[kTilesAcross];
#pragma unroll
    for (int i = 0; i < kTilesAcross; ++i) columns[i] = load_at(n * kTilesAcross + i);
#pragma unroll
    for (int down = 0; down < kTilesDown; ++down) {
      const Tile tiles[] = {tile_at(Share<kPhase>::tile_index(n, 0, down)),
                            tile_at(Share<kPhase>::tile_index(n, 1, down))};
#pragma unroll
      for (int i = 0; i < kTilesAcross; ++i) multiply_chunk(sums[down][i], tiles, columns[i]);
    }
  }

  // The lanes' first rows have a sum for every seat between them.
  LSWM_DEVICE static bool any_nan(const WarpSums& sums) {
    float total = 0.0f;
#pragma unroll
    for (const auto& corners : sums[0]) total += fabsf(corners[0]) + fabsf(corners[1]);
    return __any_sync(~0u, total != total);
  }

  // A loop cannot index registers, so this takes the weights from L2.
  template <Phase kPhase>
  LSWM_DEVICE void multiply_again(Moment now) const {
    const u32 zero = fresh_zero(now, sizes_);
    const Tile* tiles = OwnWeights::in_l2(workspace_, place.head + zero, thread() + zero);
    WarpSums sums = {};
#pragma unroll 1
    for (int n = 0; n < Share<kPhase>::kOwnChunks + zero; ++n) {
      add_chunk<kPhase>(
          sums, n, [&](int i) { return load_global(tiles + i * kTeamThreads); },
          [&](int i) { return operands_.await<kPhase>(i, ring_, zero); });
    }
    hand_over<kPhase>(sums);
  }

  template <Phase kPhase>
  LSWM_DEVICE void hand_over(WarpSums& sums) const {
#pragma unroll
    for (int down = 0; down < kTilesDown * kTf32; ++down) {
      const float scale = __shfl_sync(~0u, weight_scale_, kPhase * kTilesDown + down);
#pragma unroll
      for (int i = 0; i < 4 * kTilesAcross; ++i) sums[down][i / 4][i % 4] *= scale;
    }
    partial_sums_.store(sums);
  }

  const OwnWeights weights_;
  Ring ring_;
  OperandLoads operands_;
  const PartialSums partial_sums_;
  const Workspace& workspace_;
  const Sizes& sizes_;
  u32 glanced_;
  float weight_scale_;  // with TF32; the warp's first lanes have one each
};

}  // namespace lswm
