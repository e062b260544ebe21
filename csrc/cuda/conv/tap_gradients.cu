// The taps' gradients, from their spectrum.
#include "cuda/conv/taps.cuh"
#include "cuda/conv/team.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_tap_gradients(Complex* spectra, Taps gradients, i64 filters) {
  const Team team(filters);
  Points x;
  SpectrumShare(spectra, team.filter, team.thread).load(x);
#pragma unroll
  for (int j = 0; j < kPoints; ++j) x[j] = x[j] * kInverseSize;
  team.fft.inverse(x);
  Response<RowPlace>(gradients, team.filter, team.first).store(x);
}
