// Moving values between the lanes of vectors.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "simd.h"

#define LSWM_UNROLL _Pragma("GCC unroll 16")

namespace lswm {

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// Lane i of the result is lane kFrom[i] of a and b laid end to end.
template <int... kFrom, class V>
LSWM_INLINE inline V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, decltype(a < a){kFrom...});
#endif
}

template <class V, int... kLane>
LSWM_INLINE inline void zip(V& a, V& b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
  const V low = shuffle<(kLane / 2 + kLane % 2 * kCount)...>(a, b);
  b = shuffle<(kCount / 2 + kLane / 2 + kLane % 2 * kCount)...>(a, b);
  a = low;
}

// (a0 a1 a2 a3, b0 b1 b2 b3) becomes (a0 b0 a1 b1, a2 b2 a3 b3).
template <class V>
LSWM_INLINE inline void zip(V& a, V& b) {
  zip(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

template <class V, int... kLane>
LSWM_INLINE inline void unzip(V& a, V& b, std::integer_sequence<int, kLane...>) {
  const V even = shuffle<(2 * kLane)...>(a, b);
  b = shuffle<(2 * kLane + 1)...>(a, b);
  a = even;
}

// Undoes `zip`.
template <class V>
LSWM_INLINE inline void unzip(V& a, V& b) {
  unzip(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

// Transposes a square of as many vectors as each has lanes.
template <class V, int kCount>
LSWM_INLINE inline void transpose(V (&rows)[kCount]) {
  static_assert(kCount == kLanesOf<V>);
  LSWM_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    const int span = kCount / 2 >> round;
    LSWM_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (!(j & span)) zip(rows[j], rows[j + span]);
    }
  }
}

// Lane i holds from[i % kPeriod]. On x86 this is one load, which compilers do not find unaided.
template <int kPeriod, class T>
LSWM_INLINE inline Vector<T> repeated(const T* from) {
  using V = Vector<T>;
  constexpr int kBytes = kPeriod * sizeof(T);
  [[maybe_unused]] const auto* words = reinterpret_cast<const float*>(from);
  if constexpr (kBytes == sizeof(V)) {
    return WholeVector<T>().load(from);
  } else if constexpr (kBytes == sizeof(int64_t)) {
    int64_t pair;
    std::memcpy(&pair, from, sizeof pair);
    return (V)broadcast(pair);
  } else {
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512DQ__)
    return (V)(kBytes == 16 ? _mm512_maskz_broadcast_f32x4(-1, _mm_loadu_ps(words))
                            : _mm512_maskz_broadcast_f32x8(-1, _mm256_loadu_ps(words)));
#elif LSWM_VECTOR_BYTES == 32 && defined(__AVX2__)
    return (V)_mm256_broadcast_ps(reinterpret_cast<const __m128*>(words));
#else
    V result;
    for (int lane = 0; lane < kLanes<T>; ++lane) result[lane] = from[lane % kPeriod];
    return result;
#endif
  }
}

}  // namespace lswm
