// The convolution's activations and their slopes in fp32, for the CPU and CUDA kernels.
//
// V is a float or a vector of them. Before including this, declare for each V in use
//   V lswm::reciprocal(V a)
//   V lswm::power_of_two(V a)   // 2^a for a ≤ 0, down to −∞; tiny results may be 0
//
// Both activations are a·p(a), where p rises from 0 to 1. They compute p's distance from the nearer
// of those ends, so results keep their relative accuracy where a is very negative.
#pragma once

#ifdef __CUDACC__
#define LSWM_ACTIVATION \
  template <class V>    \
  __device__ __forceinline__
#else
#define LSWM_ACTIVATION \
  template <class V>    \
  inline __attribute__((always_inline))
#endif

namespace lswm::conv {

// An activation at one point. An unused member costs nothing.
template <class V>
struct Activated {
  V value, slope;
};

constexpr float kLog2E = 1.44269504f;

LSWM_ACTIVATION Activated<V> silu(V a) {
  const V decay = power_of_two((a < 0.0f ? a : -a) * kLog2E);
  const V larger = reciprocal(1.0f + decay), smaller = decay * larger;
  const V p = a < 0.0f ? smaller : larger;
  return {a * p, p + a * (smaller * larger)};
}

// p is the normal distribution function. Its tail has the form of Abramowitz and Stegun's 26.2.17,
// with more terms, fitted to a relative error of 1e-7.
LSWM_ACTIVATION Activated<V> gelu(V a) {
  const V bell = power_of_two(a * a * (-0.5f * kLog2E));
  const V t = reciprocal(1.0f + 0.3015625f * (a < 0.0f ? -a : a));
  V series = 0.0365474297f * t - 0.158158966f;
  series = series * t + 0.203635766f;
  series = series * t - 0.0520689462f;
  series = series * t + 0.12792345f;
  series = series * t + 0.100497694f;
  series = series * t + 0.121371335f;
  series = series * t + 0.120252192f;
  const V tail = series * (t * bell), p = a < 0.0f ? tail : 1.0f - tail;
  return {a * p, p + a * (0.398942280f * bell)};
}

}  // namespace lswm::conv
