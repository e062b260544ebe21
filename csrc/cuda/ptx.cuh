// Every line of inline PTX, and every access to memory.
#pragma once

#include "cuda/types.cuh"

#define LSWM_DEVICE __device__ __forceinline__

// How often a kernel asks for another block's signal before it gives up. Tests lower it.
#ifndef LSWM_MOST_POLLS
#define LSWM_MOST_POLLS (1 << 26)
#endif

namespace lswm {

// Memory. T is at most 16 bytes, and each address is a multiple of its size.

template <class T>
LSWM_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) u8 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

template <class T>
LSWM_DEVICE T load_shared(const T* from) {
  return *from;
}

// One access of 16 bytes. Split into its used parts, a strided load would have bank conflicts.
template <class T>
LSWM_DEVICE T load_shared_whole(const T* from) {
  static_assert(sizeof(T) == 16);
  u32 words[4];
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(u32(__cvta_generic_to_shared(from)))
               : "memory");
  T value;
  memcpy(&value, words, 16);
  return value;
}

template <class T>
LSWM_DEVICE void store_shared(T* to, T value) {
  *to = value;
}

template <class T>
LSWM_DEVICE T load_global(const T* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}

template <class T>
LSWM_DEVICE void store_global(T* to, T value) {
  __builtin_assume(__isGlobal(to));
  *to = value;
}

// An `if` around a store tends to become a branch, which the compiler schedules nothing across.
template <class T>
LSWM_DEVICE void store_global_if(bool wanted, T* to, T value) {
  const u64 address = __cvta_generic_to_global(to);
  Select<sizeof(T) == 2, u16, u32> words[(sizeof(T) + 3) / 4];
  memcpy(words, &value, sizeof(T));
#define LSWM_STORE(instruction, ...)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }" ::"r"(u32{wanted}), \
               "l"(address), __VA_ARGS__                                                         \
               : "memory")
  if constexpr (sizeof(T) == 2) {
    LSWM_STORE("st.global.b16 [%1], %2", "h"(words[0]));
  } else if constexpr (sizeof(T) == 4) {
    LSWM_STORE("st.global.b32 [%1], %2", "r"(words[0]));
  } else if constexpr (sizeof(T) == 8) {
    LSWM_STORE("st.global.v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
  } else {
    LSWM_STORE("st.global.v4.b32 [%1], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
  }
#undef LSWM_STORE
}

// Starts to bring a line into L2, and holds no register while it comes.
LSWM_DEVICE void prefetch_l2_if(bool wanted, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(u32{wanted}),
      "l"(__cvta_generic_to_global(from)));
}

LSWM_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy 4, 8 or 16 bytes from global to shared memory. If they are not wanted, it reads
// nothing and writes zeros.
template <class T>
LSWM_DEVICE void copy_async(T* to, const T* from, bool wanted) {
  constexpr u32 kBytes = sizeof(T);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(wanted ? kBytes : 0)
               : "memory");
}

// Closes this thread's current group of copies.
LSWM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
LSWM_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Counters between the blocks of any grid.

LSWM_DEVICE void count_up_and_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

LSWM_DEVICE u32 load_and_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
               : "=r"(count)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return count;
}

// Numbers.

LSWM_DEVICE float to_float(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Rounds two values to the nearest bf16 or f16. `low` lands in the low half of the word.
template <class T>
LSWM_DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// `first ? a : b`, which the compiler cannot turn into a branch.
LSWM_DEVICE float select_in_line(bool first, float a, float b) {
  float result;
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %1, %2, p; }"
      : "=f"(result)
      : "f"(a), "f"(b), "r"(u32{first}));
  return result;
}

// Within one unit in the last place. Denormals, in or out, count as zero.
LSWM_DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// The same.
LSWM_DEVICE float square_root(float value) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Within two units in the last place. A denormal result counts as zero.
LSWM_DEVICE float power_of_two(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

// Four floats, each as the nearest TF32 value and the rest. Volatile, because splitting weights
// ahead of a loop would double the registers that they take. From 3.402e38 up, the rest is not
// finite.
struct Tf32Parts {
  Vector<u32, 4> high, low;

  LSWM_DEVICE explicit Tf32Parts(Vector<u32, 4> whole) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("add.u32 %0, %2, 0x1000; and.b32 %0, %0, 0xffffe000; sub.f32 %1, %2, %0;"
                   : "=&r"(high.at[i]), "=r"(low.at[i])
                   : "r"(whole.at[i]));
    }
  }
};

// Whole warps. Below, a lane is (g, c) = (lane / 4, lane % 4).

// Returns `value`. A compiler that is short of registers would find it again at each use.
LSWM_DEVICE u32 held_in_register(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

LSWM_DEVICE u32 warp_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// A barrier for warps 2 · couple and 2 · couple + 1 alone.
LSWM_DEVICE void sync_two_warps(u32 couple) {
  asm volatile("bar.sync %0, 64;" ::"r"(couple + 1) : "memory");
}

// Loads four 8 × 8 matrices of 16-bit values from shared memory. Lane l points to the 16 bytes of
// row l % 8 of matrix l / 8. Of each matrix, a lane gets row g's columns 2c and 2c + 1, or, if
// kTransposed, column g's rows 2c and 2c + 1.
template <bool kTransposed>
LSWM_DEVICE Vector<u32, 4> load_matrices(const void* row) {
  Vector<u32, 4> m;
#define LSWM_LOAD(modifier)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])                   \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (kTransposed) {
    LSWM_LOAD(".trans");
  } else {
    LSWM_LOAD("");
  }
#undef LSWM_LOAD
  return m;
}

// sum[16 × 8] += a[16 × 16] b[16 × 8] on tensor cores, with a and b in T. A lane holds
//   a     (g, 2c..), (g + 8, 2c..), (g, 2c + 8..), (g + 8, 2c + 8..), two columns a word
//   b     (2c.., g), (2c + 8.., g), two rows a word
//   sum   (g, 2c), (g, 2c + 1), (g + 8, 2c), (g + 8, 2c + 1)
// With T = float, a word is one value, truncated to TF32, and the product is half as deep.
template <class T>
LSWM_DEVICE void mma(float (&sum)[4], Vector<u32, 4> a, u32 b0, u32 b1) {
#define LSWM_MMA(depth, type)                                                    \
  asm volatile("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type      \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) {
    LSWM_MMA("k16", "bf16");
  } else if constexpr (kSame<T, f16>) {
    LSWM_MMA("k16", "f16");
  } else {
    LSWM_MMA("k8", "tf32");
  }
#undef LSWM_MMA
}

// Blocks that wait for each other.

// Returns the count before. It orders nothing.
LSWM_DEVICE u32 take_ticket(u32* counter) {
  u32 ticket;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(ticket)
               : "l"(__cvta_generic_to_global(counter)));
  return ticket;
}

LSWM_DEVICE void add_one_and_release_if(bool wanted, u32* counter) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.release.gpu.global.add.u32 [%1], 1; }" ::"r"(
          u32{wanted}),
      "l"(__cvta_generic_to_global(counter))
      : "memory");
}

// Waits until the counter has reached `count`, modulo 2³², and acquires what was released on it.
//
// A poll is a round trip to L2. So a count that never comes ends the kernel within about half a
// minute, and the next call that waits for the GPU raises an error. It ends by a store to null:
// with a trap in the time loop, the compiler keeps no loop counter in a uniform register.
LSWM_DEVICE void await_count(const u32* counter, u32 count) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 left, ahead; mov.b32 left, %2;"
      "again: ld.acquire.gpu.global.u32 ahead, [%0];"
      "sub.s32 ahead, ahead, %1; setp.ge.s32 p, ahead, 0; @p bra ended;"
      "sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra again;"
      "st.global.u32 [%3], left; ended: }" ::"l"(__cvta_generic_to_global(counter)),
      "r"(count), "n"(LSWM_MOST_POLLS), "l"(u64{0})
      : "memory");
}

// Cooperative grids. Relaxed accesses, of whole words, are for what other blocks touch meanwhile.

constexpr u32 kEmptyWord = 0xffffffff;  // a NaN as a float, and two as bf16 or f16

LSWM_DEVICE Vector<u32, 4> load_relaxed(const Vector<u32, 4>* from) {
  Vector<u32, 4> words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return words;
}

// If it is not wanted, the result is zero.
LSWM_DEVICE u32 load_relaxed_if(bool wanted, const u32* from) {
  u32 word = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.b32 %0, [%1]; }"
               : "+r"(word)
               : "l"(__cvta_generic_to_global(from)), "r"(u32{wanted})
               : "memory");
  return word;
}

LSWM_DEVICE void store_relaxed_if(bool wanted, u32* to, u32 word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.b32 [%1], %2; }" ::"r"(
          u32{wanted}),
      "l"(__cvta_generic_to_global(to)), "r"(word)
      : "memory");
}

LSWM_DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Returns `seen`, or if that is empty, the first value at `from` that is not.
//
// A poll is a round trip to L2. So a word that never comes ends the kernel within about half a
// minute, and the next call that waits for the GPU raises an error. It ends by a store to null:
// with a trap in the time loop, the compiler keeps no loop counter in a uniform register.
LSWM_DEVICE u32 await_word(const u32* from, u32 seen) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 left; setp.ne.u32 p, %0, %2; @p bra ended; mov.b32 left, %3;"
      "again: ld.relaxed.gpu.global.b32 %0, [%1]; setp.ne.u32 p, %0, %2; @p bra ended;"
      "sub.u32 left, left, 1; setp.ne.u32 p, left, 0; @p bra again;"
      "st.global.u32 [%4], left; ended: }"
      : "+&r"(seen)
      : "l"(__cvta_generic_to_global(from)), "n"(kEmptyWord), "n"(LSWM_MOST_POLLS), "l"(u64{0})
      : "memory");
  return seen;
}

// Clusters, from sm_90.

// An mbarrier in shared memory. A round ends when it has been told how many bytes to expect, and
// `send_to_block` has delivered as many, in either order.
struct alignas(8) ByteCounter {
  u64 opaque;
};

// By one thread, and followed by `sync_cluster`.
LSWM_DEVICE void initialise(ByteCounter* counter) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(counter))
      : "memory");
}

// By one thread a round.
LSWM_DEVICE void expect_bytes(ByteCounter* counter, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(counter)),
      "r"(bytes)
      : "memory");
}

// Writes a word where `to` lies in block `rank`, and counts it on that block's `counter`.
LSWM_DEVICE void send_to_block(u32 rank, u32* to, u32 word, ByteCounter* counter) {
  const auto mapped = [rank](const void* own) {
    u32 address;
    // Volatile, or a large cluster's addresses would all be kept in registers.
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                 : "=r"(address)
                 : "r"(shared_address(own)), "r"(rank));
    return address;
  };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          mapped(to)),
      "r"(word), "r"(mapped(counter))
      : "memory");
}

// Waits for the end of a round, counted from 0, and acquires what was sent in it. A plain acquire
// also empties the L1 cache; from CUDA 12.8 it can be confined to shared memory.
//
// After the first try, each sleeps for at most a microsecond. So a round that never ends traps
// within about a minute, and the next call that waits for the GPU raises an error.
LSWM_DEVICE void await_round(ByteCounter* counter, u32 round) {
#define LSWM_TRY(order) "mbarrier.try_wait.parity" order ".cluster.shared::cta.b64 p, [%0], %1"
#define LSWM_AWAIT(order, fence) \
  asm volatile("{ .reg .pred p; .reg .u32 left;" LSWM_TRY(order) ";"        \
               "@p bra ended; mov.u32 left, %2;"                            \
               "again:" LSWM_TRY(order) ", 1000; @p bra ended;"             \
               "sub.u32 left, left, 1; setp.ne.u32 p, left, 0;"             \
               "@p bra again; trap; ended: }" fence                         \
               ::"r"(shared_address(counter)), "r"(round % 2), "n"(LSWM_MOST_POLLS) \
               : "memory")
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  LSWM_AWAIT(".relaxed", "fence.acquire.sync_restrict::shared::cluster.cluster;");
#else
  LSWM_AWAIT(".acquire", "");
#endif
#undef LSWM_AWAIT
#undef LSWM_TRY
}

LSWM_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace lswm
