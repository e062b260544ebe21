// The outputs of one step of a convolution's slots, with a thread for each slot and channel.
//
// Every block reads its slot's position, so none may change it. The new one goes to `reached`, with
// 0 for a slot that stands still, and conv_tiles.cu stores it.
#include "common/decoder.h"
#include "cuda/elements.cuh"

using namespace lswm;
using namespace lswm::decoder;

extern "C" __global__ void __launch_bounds__(THREADS, 4) conv_step(ConvStep step, i64* reached) {
  const u32 channels = step.channels, blocks_of_a_slot = (channels + THREADS - 1) / THREADS;
  const u32 slot = blockIdx.x / blocks_of_a_slot;
  const u32 channel = blockIdx.x % blocks_of_a_slot * THREADS + threadIdx.x;
  if (channel >= channels) return;
  const auto read = [&](const void* rows, i64 stride) {
    return to_float(load_global(static_cast<const ELEMENT*>(rows) + slot * stride + channel));
  };
  const auto gate = [&](const void* rows, i64 stride) { return rows ? read(rows, stride) : 1.0f; };
  const bool runs = !step.active || load_global(step.active + slot);
  const i64 position = load_global(step.positions + slot);
  const float z = read(step.u, step.u_stride) * gate(step.pre_gate, step.pre_gate_stride);
  const float post_gate = gate(step.post_gate, step.post_gate_stride);

  const int place = position & (kChunk - 1);
  float* const now =
      static_cast<float*>(step.chunk) + i64{slot * kChunk + place} * channels + channel;
  const float* const taps = static_cast<const float*>(step.first_taps) + channel;
  // All loads are issued before any is used, so the thread waits for memory once.
  float inputs[kChunk], weights[kChunk];
#pragma unroll
  for (int delay = 0; delay < kChunk; ++delay) {
    inputs[delay] = delay <= place ? load_global(now - delay * channels) : 0.0f;
    weights[delay] = delay <= place ? load_global(taps + delay * channels) : 0.0f;
  }
  float sum = inputs[0];  // the current place still holds what is due
#pragma unroll
  for (int delay = kChunk - 1; delay > 0; --delay) sum += weights[delay] * inputs[delay];
  const float y = runs ? (sum + weights[0] * z) * post_gate : 0.0f;
  store_global(static_cast<ELEMENT*>(step.y) + i64{slot} * channels + channel,
               from_float<ELEMENT>(y));
  store_global_if(runs, now, z);
  store_global_if(channel == 0, reached + slot, runs ? position + 1 : 0);
}
