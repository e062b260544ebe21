// Vectors as wide as the instruction set that this build targets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

// The tests define this, to run AVX-512's shapes on machines without it.
#ifndef LSWM_VECTOR_BYTES
#if defined(__AVX512F__)
#define LSWM_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define LSWM_VECTOR_BYTES 32
#else
#define LSWM_VECTOR_BYTES 16
#endif
#endif

#define LSWM_INLINE __attribute__((always_inline))

namespace lswm {

#if LSWM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(LSWM_VECTOR_BYTES)));
};

template <class T>
using Vector = typename VectorOf<T>::type;

template <class T>
constexpr int kLanes = LSWM_VECTOR_BYTES / sizeof(T);

template <class T>
LSWM_INLINE inline Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

template <class V>
LSWM_INLINE inline V reciprocal(V a) {
  return 1.0f / a;
}

#if defined(__AVX512F__) && LSWM_VECTOR_BYTES == 64
// An estimate good to 14 bits and one Newton step: as exact as a division to within a rounding, in
// a quarter of the time.
LSWM_INLINE inline Vector<float> reciprocal(Vector<float> a) {
  const Vector<float> estimate = _mm512_rcp14_ps(a);
  return estimate + estimate * (1.0f - a * estimate);
}
#endif

template <class V>
LSWM_INLINE inline V damping(V a) {
  using Bits = decltype(a < a);
  const Bits sign = (Bits)(-V{});
  return reciprocal(1.0f + (V)((Bits)a & ~sign));
}

// Adds the lanes by halves.
template <class T, int Bytes = LSWM_VECTOR_BYTES, class V>
LSWM_INLINE inline T total(V a) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return a[0] + a[1];
  } else {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half low, high;
    std::memcpy(&low, &a, sizeof low);
    std::memcpy(&high, reinterpret_cast<const char*>(&a) + sizeof low, sizeof high);
    return total<T, Bytes / 2>(low + high);
  }
}

// Access to the caller's memory, which may be misaligned and may end inside a vector.

template <class T>
struct WholeVector {
  typedef T Unaligned __attribute__((vector_size(LSWM_VECTOR_BYTES), aligned(sizeof(T))));

  Vector<T> load(const T* from) const { return *reinterpret_cast<const Unaligned*>(from); }
  void store(T* to, Vector<T> value) const { *reinterpret_cast<Unaligned*>(to) = value; }
};

template <class T>
struct PartVector {
  int64_t lanes;

  Vector<T> load(const T* from) const {
    Vector<T> value{};
    std::memcpy(&value, from, lanes * sizeof(T));
    return value;
  }
  void store(T* to, Vector<T> value) const { std::memcpy(to, &value, lanes * sizeof(T)); }
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // Piece `index` of `count`; their sizes differ by at most 1.
  Range piece(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(first feature, access) for each vector of `features`.
template <class T, class Body>
LSWM_INLINE inline void for_each_vector(Range features, Body body) {
  int64_t j = features.begin;
  for (; j + kLanes<T> <= features.end; j += kLanes<T>) body(j, WholeVector<T>{});
  if (j < features.end) body(j, PartVector<T>{features.end - j});
}

}  // namespace lswm
