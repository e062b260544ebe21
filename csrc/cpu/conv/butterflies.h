// Splits a polynomial modulo X^rm − ρ^r into its r remainders modulo X^m − ρ·ω^k, where ω^r = 1.
//
// That is a product with the powers of ρ, and then a DFT of r points. Half of the instructions are
// additions, which recent processors run beside their multiply-adds.
#pragma once

#include <utility>

#include "../../common/complex.h"
#include "../lanes.h"

namespace lswm::conv {

template <class T>
using Points = ComplexOf<Vector<T>>;

// (a, b) becomes (a + b, a − b).
template <class V>
LSWM_INLINE inline void sum_and_difference(ComplexOf<V>& a, ComplexOf<V>& b) {
  const ComplexOf<V> sum = a + b;
  b = a - b;
  a = sum;
}

// (a, b) becomes (a + i·b, a − i·b).
template <class V>
LSWM_INLINE inline void turned_sum_and_difference(ComplexOf<V>& a, ComplexOf<V>& b) {
  const ComplexOf<V> sum = {a.re - b.im, a.im + b.re};
  b = {a.re + b.im, a.im - b.re};
  a = sum;
}

// a·conj(w). Written as `times_conjugate` is, it would cost GCC a negation.
template <class V>
LSWM_INLINE inline ComplexOf<V> turned_back(ComplexOf<V> a, ComplexOf<V> w) {
  return {a.re * w.re + a.im * w.im, a.im * w.re - a.re * w.im};
}

// x[k] becomes Σ x[n]·ω^kn.
template <class T, int kRadix>
LSWM_INLINE inline void dft(Points<T> (&x)[kRadix]) {
  if constexpr (kRadix == 2) {
    sum_and_difference(x[0], x[1]);
  } else if constexpr (kRadix == 3) {
    sum_and_difference(x[1], x[2]);
    const Points<T> sum = x[0] + x[1];
    x[1] = x[0] - x[1] * broadcast<T>(0.5);
    x[2] = x[2] * broadcast<T>(0.86602540378443865);  // sin 120°
    turned_sum_and_difference(x[1], x[2]);
    x[0] = sum;
  } else if constexpr (kRadix == 5) {
    const Vector<T> cos72 = broadcast<T>(0.30901699437494742);
    const Vector<T> sin72 = broadcast<T>(0.95105651629515357);
    const Vector<T> cos144 = broadcast<T>(-0.80901699437494742);
    const Vector<T> sin144 = broadcast<T>(0.58778525229247313);
    Points<T> a = x[1], b = x[2], c = x[3], d = x[4];
    sum_and_difference(a, d), sum_and_difference(b, c);
    x[1] = x[0] + a * cos72 + b * cos144, x[4] = d * sin72 + c * sin144;
    x[2] = x[0] + a * cos144 + b * cos72, x[3] = d * sin144 - c * sin72;
    turned_sum_and_difference(x[1], x[4]), turned_sum_and_difference(x[2], x[3]);
    x[0] = x[0] + a + b;
  } else {
    static_assert(kRadix == 4 || kRadix == 8);
    constexpr int kHalf = kRadix / 2;
    Points<T> even[kHalf], odd[kHalf];
    LSWM_UNROLL
    for (int k = 0; k < kHalf; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
    dft<T>(even), dft<T>(odd);
    LSWM_UNROLL
    for (int k = 0; k < kHalf; ++k) {
      const int eighths = k * 8 / kRadix;  // ω^k, in eighths of a turn
      if (eighths % 2) {
        const Points<T> turned = {odd[k].re - odd[k].im, odd[k].re + odd[k].im};
        odd[k] = turned * broadcast<T>(0.70710678118654752);
      }
      if (eighths / 2) {
        turned_sum_and_difference(even[k], odd[k]);
      } else {
        sum_and_difference(even[k], odd[k]);
      }
      x[k] = even[k], x[kHalf + k] = odd[k];
    }
  }
}

// The k of the remainder that a split leaves at this place. Bit-reversed places make a spectrum's
// order the same for every choice of radices, and the same as on the GPU.
constexpr int remainder_at(int place, int radix) {
  return radix % 2 ? place : place % 2 * (radix / 2) + remainder_at(place / 2, radix / 2);
}

// Moves each remainder to its place, or back.
template <class V, int kRadix, int... kPlace>
LSWM_INLINE inline void reorder(ComplexOf<V> (&x)[kRadix], std::integer_sequence<int, kPlace...>) {
  const ComplexOf<V> moved[] = {x[std::integral_constant<int, remainder_at(kPlace, kRadix)>()]...};
  ((x[kPlace] = moved[kPlace]), ...);
}

// power(n) is ρ^n. With kReal, the imaginary parts count as zero.
template <class T, bool kReal = false, int kRadix, class Power>
LSWM_INLINE inline void split(Points<T> (&x)[kRadix], Power power) {
  LSWM_UNROLL
  for (int n = 1; n < kRadix; ++n) x[n] = kReal ? power(n) * x[n].re : x[n] * power(n);
  dft<T>(x);
  reorder(x, std::make_integer_sequence<int, kRadix>());
}

// Undoes `split`, except that it leaves the values multiplied by the radix.
template <class T, int kRadix, class Power>
LSWM_INLINE inline void join(Points<T> (&x)[kRadix], Power power) {
  reorder(x, std::make_integer_sequence<int, kRadix>());
  dft<T>(x);
  LSWM_UNROLL
  for (int n = 1; 2 * n < kRadix; ++n) {  // the inverse DFT is the DFT in the opposite order
    std::swap(x[n].re, x[kRadix - n].re), std::swap(x[n].im, x[kRadix - n].im);
  }
  LSWM_UNROLL
  for (int n = 1; n < kRadix; ++n) x[n] = turned_back(x[n], power(n));
}

}  // namespace lswm::conv
