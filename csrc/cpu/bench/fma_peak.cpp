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
  // Enough independent sums to hide the latency of each. The volatile hides their values from the
  // compiler, and makes it compute their total.
  constexpr int kSums = kVectorRegisters * 3 / 4;
  volatile T opaque = 0.75;
  const Vector<T> factor = broadcast<T>(opaque);
  Vector<T> sums[kSums];
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) sums[i] = broadcast<T>(opaque);
  for (; count > 0; count -= kSums * kLanes<T>) {
#pragma GCC unroll 32
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) opaque = total<T>(sums[i]);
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
