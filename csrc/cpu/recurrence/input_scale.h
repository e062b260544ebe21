// Scales one head's input at one step, as lswm_kernels/recurrence/reference.py specifies.
// Done here, it reads rows that are in cache anyway.
#pragma once

#include <cmath>
#include <limits>

#include "../simd.h"
#include "lswm.h"

namespace lswm {

// y = x / sqrt(floor + slope · Σx²).
template <class T>
class InputScale {
 public:
  using V = Vector<T>;

  // y = factor · (shrinkage · x). The shrinkage is 1 unless Σx² would overflow. The two stay apart
  // because their product can be a denormal, which the kernels flush.
  struct Scale {
    T factor, shrinkage;

    LSWM_INLINE V operator()(V x) const { return factor * (shrinkage * x); }
  };

  explicit InputScale(const LswmSweep& sweep) : width_(sweep.width), present_(sweep.input_scale) {
    if (!present_) return;
    const T* gain_and_limit = static_cast<const T*>(sweep.input_scale);
    const T limit = gain_and_limit[1];
    gain_ = gain_and_limit[0];
    floor_ = 1 / (gain_ * gain_);
    slope_ = limit == 0 ? 0 : 1 / (limit * limit * width_);
  }

  explicit operator bool() const { return present_; }

  Scale of(const T* x) const {
    if (slope_ == 0) return {gain_, 1};
    const T square = floor_ + slope_ * sum([&](auto load) { return load(x) * load(x); });
    if (!std::isinf(square)) return {1 / std::sqrt(square), 1};
    // So far above the limit, `floor` is lost in rounding.
    const T shrinkage = std::ldexp(T{1}, -std::numeric_limits<T>::max_exponent * 5 / 8);
    const T squares = sum([&](auto load) { return (shrinkage * load(x)) * (shrinkage * load(x)); });
    return {1 / std::sqrt(slope_ * squares), shrinkage};
  }

  // Turns the gradient of y into that of x, in place.
  void backward(const T* x, T* gradient) const {
    const Scale scale = of(x);
    const T along_y = slope_ * sum([&](auto load) { return load(gradient) * scale(load(x)); });
    for_each_vector<T>({0, width_}, [&](int64_t j, auto access) LSWM_INLINE {
      const V y = scale(access.load(x + j));
      access.store(gradient + j, scale(access.load(gradient + j) - along_y * y));
    });
  }

 private:
  // Adds term(load) over the features, where load(row) gives a row's next vector.
  template <class Term>
  LSWM_INLINE T sum(Term term) const {
    V sums{};
    for_each_vector<T>({0, width_}, [&](int64_t j, auto access) LSWM_INLINE {
      sums += term([&](const T* row) LSWM_INLINE { return access.load(row + j); });
    });
    return total<T>(sums);
  }

  const int64_t width_;
  const bool present_;
  T gain_ = 1, floor_ = 1, slope_ = 0;
};

}  // namespace lswm
