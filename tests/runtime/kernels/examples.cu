// Small kernels for the tests of the runtime and of the PTX executor.
#include "cuda/elements.cuh"

using namespace lswm;

// Reverses each block's values through shared memory, where they lie `spacing` words apart. The two
// byte offsets are zero in a sound launch.
extern "C" __global__ void reverse(const float* from, float* to, i64 spacing, i64 global_offset,
                                   i64 shared_offset) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  float* staged = reinterpret_cast<float*>(shared_memory<char>() + shared_offset);
  from = reinterpret_cast<const float*>(reinterpret_cast<const char*>(from) + global_offset);
  store_shared(staged + threadIdx.x * spacing, load_global(from + index));
  __syncthreads();
  store_global(to + index, load_shared(staged + (THREADS - 1 - threadIdx.x) * spacing));
}

extern "C" __global__ void read_unwritten(float* to) {
  store_global(to + threadIdx.x, load_shared(shared_memory<float>() + threadIdx.x));
}

extern "C" __global__ void divergent_barrier() {
  if (threadIdx.x < 32) __syncthreads();
}

extern "C" __global__ void write_block_index(u32* to) {
  store_global(to + threadIdx.x, blockIdx.x);
}

extern "C" __global__ void convert(const float* from, bf16* to_bf16, f16* to_f16, float* back) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const float value = load_global(from + index);
  store_global(to_bf16 + index, from_float<bf16>(value));
  store_global(to_f16 + index, from_float<f16>(value));
  store_global(back + index, to_float(from_float<f16>(value)));
}

// These two move each lane's registers as they are, so only the instruction gives them a layout.
using Quad = Vector<u32, 4>;

extern "C" __global__ void multiply(const Quad* a, const Vector<u32, 2>* b, Vector<float, 4>* sums,
                                    i64 tf32) {
  const Quad left = a[threadIdx.x];
  const Vector<u32, 2> right = b[threadIdx.x];
  float (&sum)[4] = sums[threadIdx.x].at;
  if (tf32) return mma<float>(sum, left, right.at[0], right.at[1]);
  mma<bf16>(sum, left, right.at[0], right.at[1]);
}

extern "C" __global__ void load_fragments(const Quad* rows, Quad* plain, Quad* transposed) {
  Quad* row = shared_memory<Quad>() + threadIdx.x;
  *row = rows[threadIdx.x];
  __syncwarp();
  plain[threadIdx.x] = load_matrices<false>(row);
  transposed[threadIdx.x] = load_matrices<true>(row);
}

#if CLUSTER > 1
// Each thread sends its index to its twin in the next block. Sound if that expects 4 bytes of each.
extern "C" __global__ void pass_on(u32* to, i64 expected_bytes) {
  ByteCounter* counter = shared_memory<ByteCounter>();
  u32* word = reinterpret_cast<u32*>(counter + 1) + threadIdx.x;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (threadIdx.x == 0) initialise(counter);
  sync_cluster();
  send_to_block((blockIdx.x + 1) % CLUSTER, word, index, counter);
  if (threadIdx.x == 0) expect_bytes(counter, expected_bytes);
  await_round(counter, 0);
  to[index] = *word;
}
#endif
