// Sums the teams' shares of each channel's df, in a fixed order. A thread takes one tap.
#include "cuda/conv/packed/buckets.cuh"
#include "cuda/conv/taps.cuh"

using namespace lswm;
using namespace lswm::conv;

// `gradients` has a row for each channel, and any of its three may be absent. Each channel has
// `across` blocks, which cover the lags from −gradients.reverse.length up.
extern "C" __global__ void __launch_bounds__(THREADS)
    conv_packed_gather(const float* shares, Buckets buckets, const Census* census, Taps gradients,
                       u32 across) {
  const u32 channel = blockIdx.x / across;
  const int lag = blockIdx.x % across * THREADS + threadIdx.x - gradients.reverse.length;
  if (lag >= max(gradients.kernel.length, i64{1})) return;
  float sum = 0;
#pragma unroll
  for (int b = 0; b < kMostBuckets; ++b) {
    const Census found = b < buckets.used ? load_global(census + b) : Census{};
    // Beyond the longest document a share is only rounding error, where the truth is 0.
    if (u32(abs(lag)) >= found.longest) continue;
    const u32 teams = buckets.at[b].teams, parts = buckets.at[b].parts;
    const i64 period = 2 << (kLeastLogSize + b),
              team = channel / teams * parts * teams + channel % teams;
    const float* const first =
        shares + buckets.at[b].first_share + team * period + (lag & (period - 1));
    float own = 0;
#pragma unroll 4
    for (u32 part = 0; part < min(parts, found.documents); ++part) {
      own += load_global(first + part * teams * period);
    }
    sum += own;
  }
  const auto write = [channel](const TapRows& rows, int index, float value) {
    if (index < rows.length) store_global(rows.data + channel * rows.stride + index, value);
  };
  lag < 0 ? write(gradients.reverse, -1 - lag, -sum) : write(gradients.kernel, lag, sum);
  if (lag == 0) write(gradients.skip, 0, sum);
}
