// The spectrum of each filter's taps. Where a block holds one team, it may replace the taps.
#include "cuda/conv/taps.cuh"
#include "cuda/conv/team.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_spectrum(Taps taps, Complex* spectra, i64 filters) {
  const Team team(filters);
  Points x;
  Response<RowPlace>(taps, team.filter, team.first).load(x);
  team.store_spectrum(x, spectra, team.filter);
}
