// Each kernel repeats one thing that a sweep waits for, so that benchmarks/gpu/probes.py can time
// it. Each also writes a value that is right only if every repetition happened.
#include "cuda/ptx.cuh"

using namespace lswm;

using Quad = Vector<u32, 4>;

// One trip to L2 after another: each link holds the index of the next.
extern "C" __global__ void chase(const Quad* links, u32* last, i64 trips) {
  u32 at = 0;
  for (int trip = 0; trip < int(trips); ++trip) at = load_relaxed(links + at).at[0];
  store_global_if(threadIdx.x == 0, last, at);
}

// Every block reads the same `quads` from L2 in each lap, as a grid's blocks read their operands.
extern "C" __global__ void stream(const Quad* data, u32* sums, i64 quads, i64 laps) {
  constexpr int kInFlight = 8;
  u32 sum = 0;
  for (int lap = 0; lap < int(laps); ++lap) {
    for (int first = threadIdx.x; first < int(quads); first += kInFlight * THREADS) {
      Quad loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load_relaxed(data + first + i * THREADS);
#pragma unroll
      for (const Quad& quad : loaded) sum += quad.at[0] + quad.at[1] + quad.at[2] + quad.at[3];
    }
  }
  store_global(sums + blockIdx.x * THREADS + threadIdx.x, sum);
}

// The exchange of recurrence/grid/ring.cuh with one word from each block, and with `loads`, a load
// of the next block's word after the poll. `ring` is [16, blocks, 8] empty words. One round is a
// whole step here, so a word is emptied once the next round's have arrived.
extern "C" __global__ void exchange(u32* ring, u32* counts, i64 loads, i64 rounds) {
  const auto word = [&](u32 round, u32 block) {
    return ring + (round % 16 * gridDim.x + block) * 8;
  };
  u32 count = 0;
  for (u32 round = 0; round < u32(rounds); ++round) {
    if (round % 6 == 5) fence_gpu();
    store_relaxed_if(threadIdx.x == 0, word(round, blockIdx.x), count + 1);
    if (threadIdx.x < gridDim.x) await_word(word(round, threadIdx.x), kEmptyWord);
    __syncthreads();
    store_relaxed_if(threadIdx.x == 0, word(round - 1, blockIdx.x), kEmptyWord);
    count = loads ? await_word(word(round, (blockIdx.x + 1) % gridDim.x), kEmptyWord) : count + 1;
    if (loads) __syncthreads();  // as after the partial sums: the block has read all its words
  }
  store_global(counts + blockIdx.x * THREADS + threadIdx.x, count);
}

// A store, and the fence that a grid runs every few steps.
extern "C" __global__ void fence(u32* counts, i64 rounds) {
  for (u32 round = 0; round < u32(rounds); ++round) {
    store_global(counts + threadIdx.x, round + 1);
    fence_gpu();
  }
}

#if CLUSTER > 1
// Each thread sends a word to every block of its cluster, and waits for theirs. A mailbox is used
// again two rounds later, and each thread has read it before it sends for the round in between.
extern "C" __global__ void relay(u32* counts, i64 rounds) {
  struct Mailbox {
    ByteCounter counter;
    u32 words[CLUSTER][THREADS];
  };
  Mailbox* mailboxes = shared_memory<Mailbox>();
  const u32 rank = blockIdx.x % CLUSTER;
  if (threadIdx.x < 2) initialise(&mailboxes[threadIdx.x].counter);
  sync_cluster();
  u32 count = 0;
  for (u32 round = 0; round < u32(rounds); ++round) {
    Mailbox& box = mailboxes[round % 2];
#pragma unroll
    for (u32 to = 0; to < CLUSTER; ++to)
      send_to_block(to, &box.words[rank][threadIdx.x], count + 1, &box.counter);
    if (threadIdx.x == 0) expect_bytes(&box.counter, sizeof(box.words));
    await_round(&box.counter, round / 2);
    count = load_shared(&box.words[(rank + 1) % CLUSTER][threadIdx.x]);
  }
  sync_cluster();  // no block leaves while its words are on their way
  store_global(counts + blockIdx.x * THREADS + threadIdx.x, count);
}
#endif
