// y = post_gate·σ(f ∗ z + bias), with one read and one write of each row. y may be z itself.
#include "cuda/conv/item.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_forward(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Output output, Windows windows,
                 i64 filters, u32 items, u32 parts) {
#pragma unroll 1
  for (u32 index = Team(filters, parts).part; index < items; index += parts) {
    Item{windows, static_cast<u32>(filters), parts, index}.convolve(spectra, skips, z, output,
                                                                    items);
  }
}
