// Tensors hold float, double, bf16 or f16 elements. The 16-bit ones are computed in float.
#pragma once

#include <type_traits>

#include "../lanes.h"

namespace lswm::conv {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

template <class Element>
using Arithmetic = std::conditional_t<std::is_same_v<Element, double>, double, float>;

// One element for each lane of the arithmetic's vectors, as they lie in memory.
template <class Element>
struct PackedOf {
  using Lane = std::conditional_t<sizeof(Element) == 2, uint16_t, Element>;
  typedef Lane type __attribute__((vector_size(sizeof(Element) * kLanes<Arithmetic<Element>>)));
};

template <class Element>
using Packed = typename PackedOf<Element>::type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using SignedWords = Vector<int32_t>;

LSWM_INLINE inline Floats from_f16(Packed<F16> packed) {
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, (__m256i)packed);
#elif LSWM_VECTOR_BYTES == 32 && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)packed);
#else
  const Words bits = __builtin_convertvector(packed, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23), not_finite = size << 13 | 0x7f800000;
  const Words subnormal = (Words)(__builtin_convertvector((SignedWords)size, Floats) * 0x1p-24f);
  const Words magnitude = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : not_finite;
  return (Floats)(magnitude | (bits & 0x8000) << 16);
#endif
}

// Both of these round to nearest, with ties to even.
LSWM_INLINE inline Packed<F16> to_f16(Floats values) {
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return (Packed<F16>)_mm512_maskz_cvtps_ph(-1, values, _MM_FROUND_TO_NEAREST_INT);
#elif LSWM_VECTOR_BYTES == 32 && defined(__F16C__)
  return (Packed<F16>)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = (Words)values, size = bits & 0x7fffffff;
  const Words normal = (size - ((127 - 15) << 23) + 0x0fff + (size >> 13 & 1)) >> 13;
  // The last bit of 0.5f is worth 2^−24, as an f16 subnormal's is, so this addition does the
  // rounding.
  const Words subnormal = (Words)((Floats)size + 0.5f) - (126 << 23);
  const Words not_finite = 0x7c00 | ((Words)(values != values) & 0x0200);
  const Words magnitude = size < (127 - 14) << 23   ? subnormal
                          : size < (127 + 16) << 23 ? normal
                                                    : not_finite;
  return __builtin_convertvector(magnitude | (bits >> 16 & 0x8000), Packed<F16>);
#endif
}

LSWM_INLINE inline Packed<Bf16> to_bf16(Floats values) {
  const Words bits = (Words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? rounded : bits | 0x400000) >> 16,
                                 Packed<Bf16>);
}

LSWM_INLINE inline Floats from_bf16(Packed<Bf16> packed) {
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512F__)  // GCC would widen it a half at a time
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)packed) << 16);
#else
  return (Floats)(__builtin_convertvector(packed, Words) << 16);
#endif
}

// The first `count` elements, and zeros in the other lanes.
template <class Element>
LSWM_INLINE inline Packed<Element> load_packed(const Element* from, int64_t count) {
  Packed<Element> packed{};
  if (count == kLanesOf<Packed<Element>>) {
    std::memcpy(&packed, from, sizeof packed);
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512F__)
  } else if constexpr (sizeof packed == 64) {
    packed = (Packed<Element>)_mm512_maskz_loadu_ps((1 << count * sizeof *from / 4) - 1, from);
#endif
  } else {
    std::memcpy(&packed, from, count * sizeof *from);
  }
  return packed;
}

template <class Element>
LSWM_INLINE inline void store_packed(Element* to, Packed<Element> packed, int64_t count) {
  if (count == kLanesOf<Packed<Element>>) {
    std::memcpy(to, &packed, sizeof packed);
#if LSWM_VECTOR_BYTES == 64 && defined(__AVX512F__)
  } else if constexpr (sizeof packed == 64) {
    _mm512_mask_storeu_ps(to, (1 << count * sizeof *to / 4) - 1, (__m512)packed);
#endif
  } else {
    std::memcpy(to, &packed, count * sizeof *to);
  }
}

template <class Element, class T = Arithmetic<Element>>
LSWM_INLINE inline Vector<T> load(const Element* from, int64_t count = kLanes<T>) {
  const Packed<Element> packed = load_packed(from, count);
  if constexpr (std::is_same_v<Element, Bf16>) {
    return from_bf16(packed);
  } else if constexpr (std::is_same_v<Element, F16>) {
    return from_f16(packed);
  } else {
    return packed;
  }
}

template <class Element, class T = Arithmetic<Element>>
LSWM_INLINE inline void store(Element* to, Vector<Arithmetic<Element>> values,
                              int64_t count = kLanes<T>) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    store_packed(to, to_bf16(values), count);
  } else if constexpr (std::is_same_v<Element, F16>) {
    store_packed(to, to_f16(values), count);
  } else {
    store_packed(to, values, count);
  }
}

// Calls body(offset, lanes) for each vector of `count` values. Only the last can be partial.
template <class T, class Body>
LSWM_INLINE inline void in_vectors(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes<T> <= count; offset += kLanes<T>) body(offset, kLanes<T>);
  if (offset < count) body(offset, count - offset);
}

}  // namespace lswm::conv
