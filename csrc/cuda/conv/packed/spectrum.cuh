// In the launches for packed documents, each channel counts as a filter and each team makes its own
// spectrum. That saves a launch for each size, and an empty bucket costs nothing.
#pragma once

#include "cuda/conv/item.cuh"
#include "cuda/conv/packed/buckets.cuh"
#include "cuda/conv/taps.cuh"

namespace lswm::conv {

// A reference, so that each use reads it again and no register holds it through a transform.
LSWM_DEVICE const u32& documents_in(const Census* census) {
  __builtin_assume(__isGlobal(census));
  return census[LOG_SIZE - kLeastLogSize].documents;
}

// Of the taps that a document of this size can use. A thread reads back only what it wrote.
LSWM_DEVICE void make_spectrum(ChannelTaps f, const Windows& windows, const Team& team,
                               Complex* spectra) {
  f.taps.kernel.length = min(f.taps.kernel.length, i64{RowFft::kSize});
  f.taps.reverse.length = min(f.taps.reverse.length, i64{RowFft::kSize - 1});
  const u32 channel = windows.first_filter + team.filter;
  Points x;
  Response<RowPlace>(f.taps, channel / u32(f.sharers), channel / u32(f.skip_sharers), team.first)
      .load(x);
  team.store_spectrum(x, spectra, team.number());
  team.fft.release();
}

}  // namespace lswm::conv
