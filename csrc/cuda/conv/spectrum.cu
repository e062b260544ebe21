// The spectrum of each filter's taps. It carries the 1 / M that the inverse transform leaves out.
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
  team.fft.forward<false>(x);
#pragma unroll
  for (int j = 0; j < kPoints; ++j) x[j] = x[j] * kInverseSize;
  SpectrumShare(spectra, team.filter, team.thread).store(x);
}
