// The forward pass of one bucket's documents.
#include "cuda/conv/packed/spectrum.cuh"

using namespace lswm;
using namespace lswm::conv;

static_assert(SHARED_BYTES == kTeams * RowFft::kSharedBytes);

// What every bucket's launch is given.
struct Operands {
  ChannelTaps taps;
  const Census* census;
  Complex* spectra;  // scratch, with a row for each team
  Gated<ELEMENT> z;
  Output output;
  i64 channels;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_packed_forward(Operands all, Windows windows, u32 parts) {
  const u32 channels = all.channels, &items = documents_in(all.census);
  if (Team(channels, parts).part >= items) return;
  make_spectrum(all.taps, windows, Team(channels, parts), all.spectra);
#pragma unroll 1
  for (u32 index = Team(channels, parts).part; index < items; index += parts) {
    Item{windows, channels, parts, index}.convolve(all.spectra, {}, all.z, all.output, items);
  }
}
