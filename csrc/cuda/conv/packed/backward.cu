// The backward pass of one bucket's documents. Each team leaves its share of df for gather.cu.
#include "cuda/conv/gradients.cuh"
#include "cuda/conv/packed/spectrum.cuh"

using namespace lswm;
using namespace lswm::conv;

// What every bucket's launch is given. Each array is absent if no wanted gradient needs it.
struct Operands {
  ChannelTaps taps;
  const Census* census;
  Complex *spectra, *parking;  // scratch, with a row for each team
  BackwardRows rows;
  float* shares;     // from the bucket's first share, a row of 2M values for each team
  float* bias_sums;  // [channel, part and thread]; every bucket adds to them
  i64 bias_stride, channels;
};

namespace {

constexpr u32 kMostTurns = 128;  // a longer running sum would lose accuracy

// The team's row of `sums` changes from df's spectrum to df itself. Each thread has read its share
// before the transform's barriers let any other write.
LSWM_DEVICE void invert_in_place(const Team& team, Complex* sums) {
  Points x;
  SpectrumShare(sums, team.number(), team.thread).load(x);
  team.fft.release();
  team.fft.inverse(x);
  float* const df = &sums[i64{team.number()} * RowFft::kSize].re + team.first;
#pragma unroll
  for (int j = 0; j < kPoints; ++j) {
    store_global(df + RowPlace::offset(j), x[j].re * kInverseSize);
    store_global(df + RowPlace::offset(j) + RowFft::kSize, x[j].im * kInverseSize);
  }
}

}  // namespace

// `parts` is a power of two.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_packed_backward(Operands all, Windows windows, u32 parts, i64 first_share) {
  const u32 channels = all.channels, &items = documents_in(all.census);
  if (Team(channels, parts).part >= items) return;
  if (all.spectra) make_spectrum(all.taps, windows, Team(channels, parts), all.spectra);

  // A block's spare teams have rows of their own here, or they would add to a sum twice.
  const auto keep_sum = [&](const Item& item, float share) {
    const Team team = item.team();
    const u32 row = kTeams == 1 ? team.filter : blockIdx.x / parts * kTeams + team.index;
    const u32 part = item.index & (parts - 1);
    float* const sum =
        all.bias_sums + row * all.bias_stride + part * RowFft::kThreads + team.thread;
    if (all.bias_sums) store_global(sum, load_global(sum) + share);
  };
  Complex* const sums = reinterpret_cast<Complex*>(all.shares + first_share);
  Correlation df(sums, all.parking);
  if (all.shares) df.store(Team(channels, parts));
  u32 index = Team(channels, parts).part;
#pragma unroll 1
  for (; index < items; index += parts) {
    differentiate(
        {windows, channels, parts, index}, items, all.spectra, {}, all.rows, df, all.shares,
        [](const Item&, float) {}, keep_sum);
    const u32 next = index + parts;
    if (all.shares && (next >= items || (next & (kMostTurns * parts - 1)) < parts)) {
      df.carry(Team(channels, parts, index));
    }
  }
  if (all.shares) invert_in_place(Team(channels, parts, index), sums);
}
