// Each filter's two spectra for halves.cu: those of the taps within M of lag 0, and of lag M.
#include "cuda/conv/taps.cuh"
#include "cuda/conv/team.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_half_spectra(Taps taps, Complex* spectra, i64 filters) {
  const Team team(2 * filters);
  const u32 filter = team.filter / 2;
  const int first = team.first + team.filter % 2 * RowFft::kSize;
  Points x;
#pragma unroll
  for (int j = 0; j < kPoints; ++j) {
    const int lag = first + RowPlace::offset(j);
    x[j] = {tap_at(taps, filter, lag), -tap_at(taps, filter, lag - RowFft::kSize)};
  }
  if (first == 0) x[0].re += skip_of(taps, filter);
  team.store_spectrum(x, spectra, team.filter);
}
