// Each kernel repeats one thing that a sweep waits for, so that benchmarks/gpu/probes.py can time
// it. Each also writes a value that is right only if every repetition happened.
#include "cuda/ptx.cuh"

using namespace lswm;

using Quad = Vector<u32, 4>;

// One trip to L2 after another: each link holds the index of the next.
extern "C" __global__ void chase(const Quad* links, u32* last, i64 trips) {
  u32 at = 0;
  for (int trip = 0; trip < int(trips); ++trip) at = load_from_l2_if(true, links + at).at[0];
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
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = load_from_l2_if(true, data + first + i * THREADS);
#pragma unroll
      for (const Quad& quad : loaded) sum += quad.at[0] + quad.at[1] + quad.at[2] + quad.at[3];
    }
  }
  store_global(sums + blockIdx.x * THREADS + threadIdx.x, sum);
}

// A store and the barrier of recurrence/grid/barrier.cuh, and with `loads`, a load of what the next
// block stored. `slots` is [2, blocks, THREADS]. Rounds use its halves in turn, so one round's
// barrier also keeps the other half from being overwritten while it is read.
extern "C" __global__ void meet(Quad* slots, u32* counter, u32* counts, i64 loads, i64 rounds) {
  const u32 own = blockIdx.x * THREADS + threadIdx.x, all = gridDim.x * THREADS;
  const u32 next = (own + THREADS) % all;
  u32 count = 0;
  for (u32 round = 0; round < u32(rounds); ++round) {
    Quad* half = slots + round % 2 * all;
    store_global(half[own].at, count + 1);
    __syncthreads();
    add_one_and_release_if(threadIdx.x == 0, counter);
    if (threadIdx.x == 0) await_count(counter, (round + 1) * gridDim.x);
    __syncthreads();
    count = loads ? load_from_l2_if(true, half + next).at[0] : count + 1;
  }
  store_global(counts + own, count);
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
