// Brings fp32 values into f16's range, for the tensor cores.
#pragma once

#include "cuda/elements.cuh"

namespace lswm {

// Splits a vector into high + low parts in f16, after a power of two has brought its largest value
// into [2¹⁴, 2¹⁵). Each value is then right to 2⁻²² of itself or 2⁻³⁹ of the largest, however large
// or small the vector is. The high part alone has TF32's 11 bits.
class Splitter {
 public:
  LSWM_DEVICE explicit Splitter(float largest_magnitude)
      : exponent_(max(__float_as_uint(largest_magnitude) >> 23, 15u) - 14) {}

  // What to multiply the parts by, to get the values back.
  LSWM_DEVICE float scale() const { return __uint_as_float(exponent_ << 23); }

  LSWM_DEVICE float scaled(float value) const {
    return value * __uint_as_float((254 - exponent_) << 23);
  }

  template <class T, int N>
  LSWM_DEVICE void split(const float* values, Packed<T, N>& high, Packed<T, N>& low) const {
    float rest[N];
#pragma unroll
    for (int i = 0; i < N; ++i) rest[i] = scaled(values[i]);
    high = Packed<T, N>::from(rest);
#pragma unroll
    for (int i = 0; i < N; ++i) rest[i] -= high[i];
    low = Packed<T, N>::from(rest);
  }

 private:
  u32 exponent_;  // the scale's, biased; it and its inverse are normal floats
};

// Of all lanes. Magnitudes are ordered as their bits are.
LSWM_DEVICE float largest_in_warp(float value) {
  return __uint_as_float(warp_max(__float_as_uint(fabsf(value))));
}

}  // namespace lswm
