// Products straight from the caller's row-major weights, for calls too short to repay packing them.
#pragma once

#include "products.h"

namespace lswm {

// Lane i of the result is the total of sums[i]. There are as many sums as lanes.
template <int Count, class V>
LSWM_INLINE inline V totals(V (&sums)[Count]) {
  LSWM_UNROLL
  for (int round = 1; round <= __builtin_ctz(Count); ++round) {
    const int half = Count >> round;
    LSWM_UNROLL
    for (int i = 0; i < half; ++i) {
      zip(sums[i], sums[i + half]);
      sums[i] += sums[i + half];
    }
  }
  return sums[0];
}

// Dot products of Rows rows of a with Features of the weight's rows, from `feature` on.
template <int Rows, int Features, class T>
[[gnu::noinline]] void dot_tile(Panels<T> a, const T* weight, int64_t width, int64_t feature,
                                Panels<T> result) {
  const int64_t real = std::min<int64_t>(Features, width - feature);
  Vector<T> sums[Rows][Features] = {};
  for_each_vector<T>({0, width}, [&](int64_t k, auto access) LSWM_INLINE {
    LSWM_UNROLL
    for (int f = 0; f < Features; ++f) {
      const Vector<T> w = access.load(weight + (feature + (f < real ? f : 0)) * width + k);
      LSWM_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][f] += w * a(r, k);
    }
  });
  LSWM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    if constexpr (Features == kLanes<T>) {
      result(r, feature) = totals(sums[r]);
    } else {
      LSWM_UNROLL
      for (int f = 0; f < Features; ++f) result.address(r, feature)[f] = total<T>(sums[r][f]);
    }
    std::fill(result.address(r, feature) + real, result.address(r, feature) + Features, T(0));
  }
}

// result = a · weightᵀ, for `rows` rows of a.
template <class T>
void multiply_unpacked(Panels<T> a, int64_t rows, const T* weight, int64_t width, Range panels,
                       Panels<T> result) {
  constexpr int kFeatures = 4, kWidestInL1 = 256;
  const Range features = features_of<T>(panels, width);
  // A whole vector of one row's results adds up fastest, but each row then reads the weights again.
  if (rows == 1 || width <= kWidestInL1) {
    for (int64_t j = features.begin; j < features.end; j += kLanes<T>) {
      for (int64_t r = 0; r < rows; ++r) {
        dot_tile<1, kLanes<T>>(a.from_row(r), weight, width, j, result.from_row(r));
      }
    }
    return;
  }
  for (int64_t j = features.begin; j < features.end; j += kFeatures) {
    for_each_tile<kTileSums / kFeatures>(rows, [&](int64_t row, auto count) {
      dot_tile<decltype(count)::value, kFeatures>(a.from_row(row), weight, width, j,
                                                  result.from_row(row));
    });
  }
}

}  // namespace lswm
