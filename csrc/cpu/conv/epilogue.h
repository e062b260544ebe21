// The bias and the activation, applied to results while they are in cache.
#pragma once

#include <cmath>

#include "conv.h"
#include "elements.h"

namespace lswm {

// 2^a for a ≤ 0, to a relative error of 1e-7. It is 0 from −127 down.
LSWM_INLINE inline Vector<float> power_of_two(Vector<float> a) {
  constexpr float kRounding =
      0x1.8p23f + 127;  // a sum with this has 2^round(a)'s exponent bits last
  a = a > -127.0f ? a : broadcast(-127.0f);
  const Vector<float> rounded = a + kRounding, rest = a - (rounded - kRounding);
  Vector<float> series = 0.00132765364f * rest + 0.00967556593f;
  series = series * rest + 0.0555071332f;
  series = series * rest + 0.240221193f;
  series = series * rest + 0.693146967f;
  return (series * rest + 1.00000007f) * (Vector<float>)((Vector<uint32_t>)rounded << 23);
}

}  // namespace lswm

#include "../../common/activations.h"

namespace lswm::conv {

template <ConvActivation kActivation>
LSWM_INLINE inline Activated<Vector<float>> activated(Vector<float> a) {
  return kActivation == kConvSilu ? silu(a) : gelu(a);
}

// The shared formulas are only as accurate as fp32.
template <ConvActivation kActivation>
Activated<Vector<double>> activated(Vector<double> a) {
  constexpr double kRootHalf = 0.70710678118654752, kBellHeight = 0.39894228040143268;
  Vector<double> p{}, rise{};
  for (int lane = 0; lane < kLanes<double>; ++lane) {
    const double x = a[lane];
    if (kActivation == kConvSilu) {
      p[lane] = 1 / (1 + std::exp(-x));
      rise[lane] = p[lane] / (1 + std::exp(x));
    } else {
      p[lane] = std::erfc(-kRootHalf * x) / 2;
      rise[lane] = kBellHeight * std::exp(-x * x / 2);
    }
  }
  return {a * p, p + a * rise};
}

template <class T>
struct Epilogue {
  int64_t activation;  // ConvActivation
  T bias;

  // Turns f ∗ z into σ(a), in whole vectors.
  void apply(T* values, int64_t count) const {
    if (activation == kConvSilu) return activate<kConvSilu>(values, count, bias);
    if (activation == kConvGelu) return activate<kConvGelu>(values, count, bias);
    for (int64_t i = 0; i < count; i += kLanes<T>) store(values + i, load(values + i) + bias);
  }

  // The same, where there is an activation. It also multiplies g by σ′(a).
  void apply(T* values, T* g, int64_t count) const {
    if (activation == kConvSilu) return activate<kConvSilu>(values, g, count, bias);
    activate<kConvGelu>(values, g, count, bias);
  }

 private:
  template <ConvActivation kActivation>
  static void activate(T* values, int64_t count, T bias) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store(values + i, activated<kActivation>(load(values + i) + bias).value);
    }
  }

  template <ConvActivation kActivation>
  static void activate(T* values, T* g, int64_t count, T bias) {
    in_vectors<T>(count, [&](int64_t i, int64_t lanes) LSWM_INLINE {
      const auto [value, slope] = activated<kActivation>(load(values + i) + bias);
      store(values + i, value);
      store(g + i, load(g + i) * slope, lanes);  // the zeros that follow g must stay
    });
  }
};

}  // namespace lswm::conv
