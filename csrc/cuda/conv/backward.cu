// Every gradient from four transforms of each window: z and g in, f ∗ z and f ⋆ g out.
//
// A team sums conj(Z)·G over its windows in order, and writes that to its own row of `sums`. z is
// cut to the positions that the window owns, so that each product counts once. The host
// asks for `output` only where a window owns its whole row.
#include "cuda/conv/item.cuh"

using namespace lswm;
using namespace lswm::conv;

namespace {

// Shared memory holds each team's cells, and then each team's Z while it works out G. A thread
// reads only the part of Z that it wrote.
constexpr int kParkedAt = kTeams * RowFft::kSharedBytes;
static_assert(SHARED_BYTES == kParkedAt + kTeams * RowFft::kSize * sizeof(Complex));

// The running sum of conj(Z)·G. The largest transform fills the registers, and sums in memory.
class Correlation {
  SpectrumShare parked_, total_;
  Points sum_ = {};

 public:
  LSWM_DEVICE Correlation(const Team& team, Complex* sums)
      : parked_(shared_memory<Complex>() + kParkedAt / sizeof(Complex), team.index, team.thread),
        total_(sums, blockIdx.x * kTeams + team.index, team.thread) {}

  LSWM_DEVICE void begin() const {
    if (SUMS_IN_MEMORY) total_.store(sum_);
  }

  LSWM_DEVICE void park(const Points& z) const {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) store_shared(parked_.pair(j), {{z[j], z[j + 1]}});
  }

  // Returns this thread's share of Σ Re(conj(Z)·G), which is M times Σ z·g.
  LSWM_DEVICE float add(const Points& g) {
    float overlap = 0;
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair z = load_shared(parked_.pair(j));
      ComplexPair sum =
          SUMS_IN_MEMORY ? load_global(total_.pair(j)) : ComplexPair{{sum_[j], sum_[j + 1]}};
      sum.at[0] = multiply_add(conjugate(z.at[0]), g[j], sum.at[0]);
      sum.at[1] = multiply_add(conjugate(z.at[1]), g[j + 1], sum.at[1]);
      overlap = fmaf(z.at[0].re, g[j].re, fmaf(z.at[0].im, g[j].im, overlap));
      overlap = fmaf(z.at[1].re, g[j + 1].re, fmaf(z.at[1].im, g[j + 1].im, overlap));
      if (SUMS_IN_MEMORY) {
        store_global(total_.pair(j), sum);
      } else {
        sum_[j] = sum.at[0];
        sum_[j + 1] = sum.at[1];
      }
    }
    return overlap;
  }

  LSWM_DEVICE void end() const {
    if (!SUMS_IN_MEMORY) total_.store(sum_);
  }
};

}  // namespace

// `output` takes f ∗ z, and `du` and `dpre_gate` both take f ⋆ g. Any of them, and `sums`, may be
// absent. `output` may be z itself, and `du` may be g. With OWN_SKIPS, `skip_sums` is
// [filter, item, thread], and takes each thread's share of the gradient of the item's skip.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_backward(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Gated<ELEMENT> g,
                  Gated<ELEMENT> output, Gated<ELEMENT> du, Gated<ELEMENT> dpre_gate, Complex* sums,
                  float* skip_sums, Windows windows, i64 filters, u32 items, u32 parts) {
  const bool needs_output = output.rows.data, needs_dz = du.rows.data || dpre_gate.rows.data;
  Correlation df(Team(filters, parts), sums);
  if (sums) df.begin();

#pragma unroll 1
  for (u32 index = Team(filters, parts).part; index < items; index += parts) {
    const Item item = {windows, static_cast<u32>(filters), parts, index};
    Points x;
    item.window().prefetch(g, item.team().thread);
    if (sums || needs_output) {
      item.window().load<true>(x, z);
      item.team().fft.forward<RowWindow::kReal>(x);
      if (sums) df.park(x);
      if (needs_output) {
        item.after(1).multiply<false>(x, spectra, skips);
        item.after(1).team().fft.inverse(x);
        item.after(2).window().store(x, output);
      } else {
        item.team().fft.release();
      }
    }
    if (sums || needs_dz) {
      item.after(2).next_window(items).prefetch(z, item.after(2).team().thread);
      item.after(2).window().load(x, g);
      item.after(2).team().fft.forward<RowWindow::kReal>(x);
      if (sums) {
        const Team team = item.after(3).team();
        const i64 place = (i64{team.filter} * items + index) * RowFft::kThreads + team.thread;
        const float overlap = df.add(x);
        if (OWN_SKIPS && skip_sums) store_global(skip_sums + place, overlap);
      }
      if (needs_dz) {
        item.after(3).multiply<true>(x, spectra, skips);
        item.after(3).team().fft.inverse(x);
        if (du.rows.data) item.after(4).window().store(x, du);
        if (dpre_gate.rows.data) item.after(4).window().store(x, dpre_gate);
      } else {
        item.team().fft.release();
      }
    }
  }
  if (sums) df.end();
}
