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

// Within each group of kCount parts of kPart lanes: a's even or odd parts, and then b's.
template <int kPart, int kCount, int kOdd, class V, int... kLane>
LSWM_INLINE inline V alternate_parts(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    const int own = lane / kPart % kCount, part = 2 * own + kOdd;
    return lane + (part % kCount - own) * kPart + part / kCount * kLanesOf<V>;
  };
  return shuffle<source(kLane)...>(a, b);
}

// Undoes `zip`.
template <class V>
LSWM_INLINE inline void unzip(V& a, V& b) {
  constexpr auto kAllLanes = std::make_integer_sequence<int, kLanesOf<V>>();
  const V even = alternate_parts<1, kLanesOf<V>, 0>(a, b, kAllLanes);
  b = alternate_parts<1, kLanesOf<V>, 1>(a, b, kAllLanes);
  a = even;
}

// Transposes each square of kCount vectors by kCount parts, where a part is kPart lanes. x86 does a
// step in one instruction with no table if a part, or a group of them, is 16 bytes.
template <int kPart, class V, int kCount>
LSWM_INLINE inline void transpose_parts(V (&rows)[kCount]) {
  constexpr auto kAllLanes = std::make_integer_sequence<int, kLanesOf<V>>();
  LSWM_UNROLL
  for (int step = 0; step < __builtin_ctz(kCount); ++step) {
    V next[kCount];
    LSWM_UNROLL
    for (int j = 0; j < kCount / 2; ++j) {
      next[j] = alternate_parts<kPart, kCount, 0>(rows[2 * j], rows[2 * j + 1], kAllLanes);
      next[kCount / 2 + j] =
          alternate_parts<kPart, kCount, 1>(rows[2 * j], rows[2 * j + 1], kAllLanes);
    }
    LSWM_UNROLL
    for (int j = 0; j < kCount; ++j) rows[j] = next[j];
  }
}

// The same for kCount vectors that lie kPart apart.
template <int kPart, int kCount, class V>
LSWM_INLINE inline void transpose_spaced(V* rows) {
  V square[kCount];
  LSWM_UNROLL
  for (int j = 0; j < kCount; ++j) square[j] = rows[j * kPart];
  transpose_parts<kPart>(square);
  LSWM_UNROLL
  for (int j = 0; j < kCount; ++j) rows[j * kPart] = square[j];
}

// Transposes a square of as many vectors as each has lanes.
template <class V, int kCount>
LSWM_INLINE inline void transpose(V (&rows)[kCount]) {
  static_assert(kCount == kLanesOf<V>);
  if constexpr (sizeof(V{}[0]) < 4) {  // x86 has no quick `alternate_parts` for these
    LSWM_UNROLL
    for (int round = 0; round < __builtin_ctz(kCount); ++round) {
      const int span = kCount / 2 >> round;
      LSWM_UNROLL
      for (int j = 0; j < kCount; ++j) {
        if (!(j & span)) zip(rows[j], rows[j + span]);
      }
    }
  } else {  // first the lanes within each 16-byte block, and then the blocks
    constexpr int kWidth = 16 / sizeof(V{}[0]);
    LSWM_UNROLL
    for (int first = 0; first < kCount; first += kWidth) transpose_spaced<1, kWidth>(rows + first);
    LSWM_UNROLL
    for (int first = 0; first < kWidth; ++first)
      transpose_spaced<kWidth, kCount / kWidth>(rows + first);
  }
}

// Takes each row j from source(j), and hands each column j to sink(j, column).
template <class T, class Source, class Sink>
LSWM_INLINE inline void transpose_square(Source source, Sink sink) {
  Vector<T> square[kLanes<T>];
  LSWM_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) square[j] = source(j);
  transpose(square);
  LSWM_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) sink(j, square[j]);
}

template <int kGroup, int kChosen, class V, int... kLane>
LSWM_INLINE inline V spread(V a, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane - kLane % kGroup + kChosen)...>(a, a);
}

// Fills each group of kGroup lanes with its lane number `chosen`, which should be a constant.
template <int kGroup, int kTried = 0, class V>
LSWM_INLINE inline V spread(V a, int chosen) {
  if constexpr (kTried + 1 < kGroup) {
    if (chosen != kTried) return spread<kGroup, kTried + 1>(a, chosen);
  }
  return spread<kGroup, kTried>(a, std::make_integer_sequence<int, kLanesOf<V>>());
}

}  // namespace lswm
