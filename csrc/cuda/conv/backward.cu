// Every gradient of each window, as gradients.cuh works them out.
#include "cuda/conv/gradients.cuh"

using namespace lswm;
using namespace lswm::conv;

// Each of the three sums may be absent. `skip_sums` and `bias_sums` are [filter, item, thread], and
// take each thread's share of the gradient of the item's own skip, and of its bias.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_backward(Complex* spectra, OwnSkips skips, BackwardRows rows, Complex* sums,
                  float* skip_sums, float* bias_sums, Windows windows, i64 filters, u32 items,
                  u32 parts) {
  const auto keep_in = [items](float* shares) {
    return [=](const Item& item, float share) {
      const i64 row = i64{item.team().filter} * items + item.index;
      if (shares) store_global(shares + row * RowFft::kThreads + item.team().thread, share);
    };
  };
  Correlation df(sums);
  if (sums && SUMS_IN_MEMORY) df.store(Team(filters, parts));
#pragma unroll 1
  for (u32 index = Team(filters, parts).part; index < items; index += parts) {
    differentiate({windows, static_cast<u32>(filters), parts, index}, items, spectra, skips, rows,
                  df, sums, keep_in(OWN_SKIPS ? skip_sums : nullptr), keep_in(bias_sums));
  }
  if (sums && !SUMS_IN_MEMORY) df.store(Team(filters, parts));
}
