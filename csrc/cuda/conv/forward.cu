// y = post_gate·(f ∗ z), with one read and one write of each row. y may be z itself.
#include "cuda/conv/item.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_forward(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Gated<ELEMENT> y,
                 Windows windows, i64 filters, u32 items, u32 parts) {
#pragma unroll 1
  for (u32 index = Team(filters, parts).part; index < items; index += parts) {
    const Item item = {windows, static_cast<u32>(filters), parts, index};
    Points x;
    item.window().prefetch(y.gate, item.team().thread);
    item.next_window(items).prefetch(z, item.team().thread);
    item.window().load(x, z);
    item.team().fft.forward<RowWindow::kReal>(x);
    item.after(1).multiply<false>(x, spectra, skips);
    item.after(1).team().fft.inverse(x);
    item.after(2).window().store(x, y);
  }
}
