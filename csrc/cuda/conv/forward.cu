// y = post_gate·(f ∗ z), with one read and one write of each row. y may be z itself.
#include "cuda/conv/team.cuh"
#include "cuda/conv/window.cuh"

using namespace lswm;
using namespace lswm::conv;

using RowWindow = Window<ELEMENT, RowPlace, Framing::FRAMING, SHARED>;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_forward(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Gated<ELEMENT> y,
                 Windows windows, i64 filters, int items, int parts) {
#pragma unroll 1
  for (int item = Team(filters, parts).part; item < items; item += parts) {
    const Team team(filters, parts, item);
    const SpectrumShare f(spectra, team.filter, team.thread);
    const RowWindow window(windows, team.filter, item, team.first);
    Points x;
    window.prefetch(y.gate, team.thread);
    RowWindow(windows, team.filter, min(item + parts, items - 1), team.first)
        .prefetch(z, team.thread);
    window.load(x, z);
    team.fft.forward<RowWindow::kReal>(x);
    f.multiply<false>(x, skips.spectrum(team.filter, item));
    team.fft.inverse(x);
    window.store(x, y);
  }
}
