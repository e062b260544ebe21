// y = post_gate·σ(f ∗ z + bias) for a short filter, with one read and one write of each tensor.
#include "cuda/conv/direct/filter.cuh"

using namespace lswm;
using namespace lswm::conv;

namespace {

constexpr int kStagesAt = kFilterBytes + kPlaneBytes;
using Z = Plane<kFilterBytes>;
using U = Stage<Layout::U_LAYOUT, kStagesAt>;
using Y = Stage<Layout::Y_LAYOUT, kStagesAt>;  // takes u's place
using PreGate = Stage<Layout::PRE_GATE_LAYOUT, kStagesAt + kStageBytes>;
using PostGate = Stage<Layout::POST_GATE_LAYOUT, kStagesAt + (1 + PreGate::kPresent) * kStageBytes>;
static_assert(SHARED_BYTES ==
              kStagesAt + (1 + PreGate::kPresent + PostGate::kPresent) * kStageBytes);

}  // namespace

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_direct_forward(ChannelTaps taps, const float* bias, const int* documents, Tiling tiling,
                        Strided u, Strided pre_gate, Strided post_gate, Strided y) {
  const Share share(tiling);
  const Filter filter(taps, bias, tiling, share);
#pragma unroll 1
  for (u32 item = share.part; item < u32(tiling.items); item += tiling.parts) {
    const Tile tile(tiling, share, item);
    U::fetch(u, tile);
    PreGate::fetch(pre_gate, tile);
    PostGate::fetch<kOwnBegin, kOwnEnd>(post_gate, tile);
    fetch_documents(documents, tile);
    commit_copies();
    await_copies<0>();
    __syncthreads();  // every thread's copies have arrived

    Run values;
    U::read(values);
    PreGate::scale(values);
    Z::write(values);
    __syncthreads();  // z is whole, and u has been read

    if (run_is_within()) {
      filter.convolve<Z>(values);
#pragma unroll
      for (float& value : values) value = activate(value).value;
      PostGate::scale(values);
      Y::write(values);
    }
    __syncthreads();  // y is whole
    Y::flush(y, tile);
    __syncthreads();  // y is read before the next u replaces it
  }
}
