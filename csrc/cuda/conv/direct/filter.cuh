// The direct sums of a short filter, over a tile in shared memory.
//
// The impulse response f covers the lags −AHEAD to BEHIND − 1, padded with zeros to whole chunks.
// For each chunk, a thread loads a window of 16 + CHUNK values and makes 16·CHUNK products.
#pragma once

#include "cuda/conv/activation.cuh"
#include "cuda/conv/direct/tile.cuh"
#include "cuda/conv/taps.cuh"

namespace lswm::conv {

constexpr int kLags = AHEAD + BEHIND, kWindow = kRun + CHUNK;
constexpr int kRunsAhead = (AHEAD + kRun - 1) / kRun, kRunsBehind = (BEHIND + kRun - 1) / kRun;

// Shared memory starts with f as [lag, channel], and then the number of each position's document.
constexpr int kNumbersAt = kLags * kChannels * sizeof(float);
constexpr int kFilterBytes = kNumbersAt + PACKED * kPositions * sizeof(int);

// N values from shared memory, 16 bytes at a time.
template <class T, int N>
LSWM_DEVICE void load_all(T (&values)[N], const T* from) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const auto four = load_shared_whole(reinterpret_cast<const Vector<T, 4>*>(from + i));
#pragma unroll
    for (int k = 0; k < 4; ++k) values[i + k] = four.at[k];
  }
}

// A tile in fp32, as [channel, position], kAt bytes into shared memory. It is padded as a stage is.
constexpr int kPlanePitch = kPositions + 4, kPlaneBytes = kChannels * kPlanePitch * sizeof(float);

template <int kAt>
struct Plane {
  // In this lane's channel.
  LSWM_DEVICE static float* at(int position) {
    return shared_memory<float>() + kAt / sizeof(float) + lane() * kPlanePitch + position;
  }

  LSWM_DEVICE static void write(const Run& values) {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      store_shared(reinterpret_cast<Packed<float, 4>*>(at(warp() * kRun + i)),
                   Packed<float, 4>::from(values + i));
    }
  }
};

// `numbers` is [samples, L], and never falls along a row. Beyond the row, its ends are repeated.
LSWM_DEVICE void fetch_documents(const int* numbers, const Tile& tile) {
  if (PACKED && threadIdx.x < kPositions) {
    const int position = min(max(tile.origin + int(threadIdx.x), 0), int(tile.length) - 1);
    copy_async(shared_memory<int>() + kNumbersAt / sizeof(int) + threadIdx.x,
               numbers + i64{tile.sample} * tile.length + position, true);
  }
}

// Pairs the run at position `run` with the values of `Source` that lie `lag` to `lag` + CHUNK − 1
// after it, or with kEarlier, before it. Calls add(i, k, value) for position i of the run and lag k
// of the chunk. A value in another document is replaced by 0, so not even a NaN crosses. All lanes
// have the same positions, so a warp that sees no boundary takes the quick branch as one.
template <class Source, bool kEarlier, class Add>
LSWM_DEVICE void each_product(int run, int lag, Add add) {
  const int begin = kEarlier ? run - lag - CHUNK : run + lag;
  float window[kWindow];
  load_all(window, Source::at(begin));
  const int* const numbers = shared_memory<int>() + kNumbersAt / sizeof(int);
  const auto together = [numbers](int one, int other) {
    return load_shared(numbers + one) == load_shared(numbers + other);
  };
  const auto other = [](int i, int k) { return kEarlier ? CHUNK + i - k : i + k; };
  const auto add_lags = [&](int i, u32 allowed) {
#pragma unroll
    for (int k = 0; k < CHUNK; ++k) add(i, k, allowed >> k & 1 ? window[other(i, k)] : 0);
  };
  if (!PACKED || together(min(run, begin), max(run + kRun, begin + kWindow) - 1)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) add_lags(i, ~0u);
    return;
  }
  // Lane i finds the lags that stay within position i's document, and tells the others.
  const int own = lane() % kRun;
  u32 found = 0;
#pragma unroll
  for (int k = 0; k < CHUNK; ++k) found |= together(run + own, begin + other(own, k)) << k;
#pragma unroll
  for (int i = 0; i < kRun; ++i) add_lags(i, __shfl_sync(~0u, found, i));
}

// The filters of a block's channels. A barrier must come between making and using them.
class Filter {
 public:
  // Lanes beyond the last channel repeat it.
  LSWM_DEVICE Filter(const ChannelTaps& f, const float* bias, const Tiling& tiling,
                     const Share& share) {
    const u32 channel = min(share.first_channel + lane(), u32(tiling.channels) - 1);
    const u32 filter = channel / u32(f.sharers);
    const float skip = skip_of(f.taps, channel / u32(f.skip_sharers));
#pragma unroll 1
    for (int lag = warp() - AHEAD; lag < BEHIND; lag += kRuns) {
      store_shared(tap(lag), tap_at(f.taps, filter, lag) + (lag == 0 ? skip : 0));
    }
    bias_ = bias_of(bias, channel);
  }

  // This thread's run of f ∗ z + bias.
  template <class Z>
  LSWM_DEVICE void convolve(Run& a) const {
    sum<Z, true>(a, bias_);
  }

  // This thread's run of f ⋆ g.
  template <class G>
  LSWM_DEVICE void correlate(Run& dz) const {
    sum<G, false>(dz, 0);
  }

 private:
  LSWM_DEVICE static float* tap(int lag) {
    return shared_memory<float>() + (AHEAD + lag) * kChannels + lane();
  }

  template <class Source, bool kEarlier>
  LSWM_DEVICE static void sum(Run& sums, float start) {
#pragma unroll
    for (float& sum : sums) sum = start;
#pragma unroll 1
    for (int lag = -AHEAD; lag < BEHIND; lag += CHUNK) {
      float taps[CHUNK];
#pragma unroll
      for (int k = 0; k < CHUNK; ++k) taps[k] = load_shared(tap(lag + k));
      each_product<Source, kEarlier>(warp() * kRun, lag, [&](int i, int k, float value) {
        sums[i] = fmaf(taps[k], value, sums[i]);
      });
    }
  }

  float bias_;
};

}  // namespace lswm::conv
