// Multiply-adds that touch no memory: the rate that benchmarks hold the kernels against.

#include "../threads.h"

extern "C" {

struct LswmFmaPeak {
  int64_t multiply_adds;  // of single elements, over all threads
  int64_t element_size;   // 4 or 8
  int64_t threads;
};

LSWM_EXPORT LswmStatus lswm_fma_peak(const LswmFmaPeak*, const LswmHost*);
}

namespace lswm {
namespace {

template <class T>
void multiply_and_add(int64_t count) {
  constexpr int kSums = kVectorRegisters * 3 / 4;  // enough to hide the latency of each
  // The compiler can neither know what it reads from a volatile, nor skip a write to one.
  volatile Vector<T> opaque = broadcast<T>(0.75);
  const Vector<T> factor = opaque;
  Vector<T> sums[kSums];
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) sums[i] = opaque;
  for (; count > 0; count -= kSums * kLanes<T>) {
#pragma GCC unroll 32
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) opaque = sums[i];
}

}  // namespace
}  // namespace lswm

LswmStatus lswm_fma_peak(const LswmFmaPeak* call, const LswmHost* host) {
  using namespace lswm;
  return run_kernel(*host, [&](Threads threads) {
    threads.share(call->threads, [&](Range shares) {
      const int64_t count = call->multiply_adds / call->threads * shares.size();
      call->element_size == sizeof(float) ? multiply_and_add<float>(count)
                                          : multiply_and_add<double>(count);
    });
  });
}
