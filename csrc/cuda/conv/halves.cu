// The causal forward pass of rows up to twice as long as the largest transform takes, on chip.
//
// With z and y cut into halves of M positions, and F(d) the spectrum of the taps around lag d,
//     Y₀ = F(0)·Z₀        Y₁ = F(0)·Z₁ + F(M)·Z₀
// So a row takes two transforms each way, as two rows of M would. F(M)·Z₀ waits in shared memory,
// after the team's cells.
#include "cuda/conv/item.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(kTeams == 1 &&
              SHARED_BYTES == RowFft::kSharedBytes + RowFft::kSize * sizeof(Complex));

namespace {

// Z in x becomes Y.
LSWM_DEVICE void mix(const Item& item, Points& x, Complex* spectra, const OwnSkips& skips) {
  const Team team = item.team();
  const SpectrumShare near(spectra, 2 * team.filter, team.thread);
  const SpectrumShare far(spectra, 2 * team.filter + 1, team.thread);
  const SpectrumShare parked(shared_memory<Complex>() + RowFft::kSharedBytes / sizeof(Complex), 0,
                             team.thread);
  const bool is_first = item.index % 2 == 0;
  if (is_first) {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair f = load_global(far.pair(j));
      store_shared(parked.pair(j), {{x[j] * f.at[0], x[j + 1] * f.at[1]}});
    }
  }
  near.multiply<false>(x, skips.at(team.filter, item.index));
  if (!is_first) {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair earlier = load_shared(parked.pair(j));
      x[j] = x[j] + earlier.at[0];
      x[j + 1] = x[j + 1] + earlier.at[1];
    }
  }
}

}  // namespace

// `spectra` is as half_spectra.cu writes it. A row's halves are its two windows, and a block takes
// both in turn.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_halves(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Output output, Windows windows,
                i64 filters, u32 items, u32 parts) {
  const auto after = [parts](u32 index) { return index + (index % 2 ? 2 * parts - 1 : 1); };
#pragma unroll 1
  for (u32 index = 2 * Team(filters, parts).part; index < items; index = after(index)) {
    const Item item = {windows, static_cast<u32>(filters), parts, index};
    item.convolve(z, output, min(after(index), items - 1),
                  [&](const Item& same, Points& x) { mix(same, x, spectra, skips); });
  }
}
