// Every gradient of a short filter's convolution, with one read or one write of each tensor.
//
// dz reads g beyond the block's own positions, so the block works out that part of g as well.
#include "cuda/conv/direct/filter.cuh"

using namespace lswm;
using namespace lswm::conv;

namespace {

constexpr int kStagesAt = kFilterBytes + 2 * kPlaneBytes;
using Z = Plane<kFilterBytes>;
using G = Plane<kFilterBytes + kPlaneBytes>;

// Each gradient takes the place of an input that has been read by then.
using Dy = Stage<Layout::DY_LAYOUT, kStagesAt>;
using DpostGate = Stage<Layout::DPOST_GATE_LAYOUT, kStagesAt>;
using U = Stage<Layout::U_LAYOUT, kStagesAt + kStageBytes>;
using Du = Stage<Layout::DU_LAYOUT, kStagesAt + kStageBytes>;
using PreGate = Stage<Layout::PRE_GATE_LAYOUT, kStagesAt + 2 * kStageBytes>;
using DpreGate = Stage<Layout::DPRE_GATE_LAYOUT, kStagesAt + 2 * kStageBytes>;
constexpr int kPostGateAt =
    kStagesAt + (2 + (PreGate::kPresent || DpreGate::kPresent)) * kStageBytes;
using PostGate = Stage<Layout::POST_GATE_LAYOUT, kPostGateAt>;
static_assert(SHARED_BYTES == kPostGateAt + PostGate::kPresent * kStageBytes);

// The running sums of df and dbias. A team has a warp for each chunk of lags, and the block's
// SUM_TEAMS teams take its own runs in turn. No lane needs another's sums.
class TapSums {
  static constexpr int kChunks = kLags / CHUNK;
  static_assert(SUM_TEAMS * kChunks <= kRuns);
  const int team_ = warp() / kChunks, lag_ = warp() % kChunks * CHUNK - AHEAD;
  float taps_[CHUNK] = {}, bias_ = 0;

 public:
  LSWM_DEVICE void add_tile() {
    if (team_ >= SUM_TEAMS) return;
#pragma unroll 1
    for (int run = kOwnBegin + team_ * kRun; run < kOwnEnd; run += SUM_TEAMS * kRun) {
      Run z;
      load_all(z, Z::at(run));
      float taps[CHUNK] = {}, bias = 0;  // a run is summed apart, which keeps the long sums short
      each_product<G, false>(run, lag_, [&](int i, int k, float g) {
        taps[k] = fmaf(z[i], g, taps[k]);
        if (kBiased && k == 0) bias += g;
      });
#pragma unroll
      for (int k = 0; k < CHUNK; ++k) taps_[k] += taps[k];
      bias_ += bias;
    }
  }

  LSWM_DEVICE void store(float* sums, const Tiling& tiling, const Share& share) const {
    const u32 channel = share.first_channel + lane();
    if (team_ >= SUM_TEAMS || channel >= tiling.channels) return;
    const i64 first_row = (i64{share.part} * SUM_TEAMS + team_) * (kLags + 1);
    const auto row = [&](int index) {
      return sums + (first_row + index) * tiling.channels + channel;
    };
#pragma unroll
    for (int k = 0; k < CHUNK; ++k) store_global(row(AHEAD + lag_ + k), taps_[k]);
    if (lag_ == 0) store_global(row(kLags), bias_);  // only at lag 0 is g that of the run itself
  }
};

LSWM_DEVICE void copy(Run& to, const Run& from) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) to[i] = from[i];
}

}  // namespace

// `sums` is [part, team, lag, channel], with one more row of lags for the bias.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_direct_backward(ChannelTaps taps, const float* bias, const int* documents, Tiling tiling,
                         Strided u, Strided pre_gate, Strided post_gate, Strided dy, Strided du,
                         Strided dpre_gate, Strided dpost_gate, float* sums) {
  const Share share(tiling);
  const Filter filter(taps, bias, tiling, share);
  TapSums tap_sums;
#pragma unroll 1
  for (u32 item = share.part; item < u32(tiling.items); item += tiling.parts) {
    const Tile tile(tiling, share, item);
    U::fetch(u, tile);
    PreGate::fetch(pre_gate, tile);
    Dy::fetch(dy, tile);
    PostGate::fetch(post_gate, tile);
    fetch_documents(documents, tile);
    commit_copies();
    await_copies<0>();
    __syncthreads();  // every thread's copies have arrived

    Run first, second;
    U::read(first);
    PreGate::scale(first);
    Z::write(first);
    if (kActivated || DpostGate::kPresent) __syncthreads();  // z is whole

    if (run_is_within(kRunsAhead, kRunsBehind)) {
      Run a = {};
      if (kActivated || (DpostGate::kPresent && run_is_within())) filter.convolve<Z>(a);
      Dy::read(first);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        second[i] = first[i] * activate(a[i]).value;
        first[i] *= activate(a[i]).slope;
      }
      PostGate::scale(first);
      G::write(first);
    }
    __syncthreads();  // z and g are whole, and dy has been read

    if (run_is_within()) DpostGate::write(second);
    if (SUM_TEAMS) tap_sums.add_tile();
    if (Du::kPresent || DpreGate::kPresent) {
      if (run_is_within()) {
        filter.correlate<G>(first);
        copy(second, first);
        PreGate::scale(first);
        U::scale(second);
      }
      __syncthreads();  // u and pre_gate are read before their gradients replace them
      if (run_is_within()) {
        Du::write(first);
        DpreGate::write(second);
      }
    }
    __syncthreads();  // the gradients are whole
    Du::flush(du, tile);
    DpreGate::flush(dpre_gate, tile);
    DpostGate::flush(dpost_gate, tile);
    __syncthreads();  // they are read before the next inputs replace them
  }
  if (SUM_TEAMS) tap_sums.store(sums, tiling, share);
}
