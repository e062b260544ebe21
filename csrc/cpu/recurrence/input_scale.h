// Scales one head's input at one step, as lswm_kernels/recurrence/input_scale.py specifies.
// Done here, it reads rows that are in cache anyway.
#pragma once

#include <cmath>

#include "../simd.h"
#include "lswm.h"

namespace lswm {

// y = x · factor(x), with factor(x) = 1 / sqrt(floor + slope · Σx²).
template <class T>
class InputScale {
 public:
  explicit InputScale(const LswmSweep& sweep) : width_(sweep.width), present_(sweep.input_scale) {
    if (!present_) return;
    const T* gain_and_limit = static_cast<const T*>(sweep.input_scale);
    const T gain = gain_and_limit[0], limit = gain_and_limit[1];
    floor_ = 1 / (gain * gain);
    slope_ = 1 / (limit * limit * width_);
  }

  explicit operator bool() const { return present_; }

  T factor(const T* x) const { return present_ ? 1 / std::sqrt(floor_ + slope_ * dot(x, x)) : 1; }

  // Turns the gradient of y into that of x, in place.
  void backward(const T* x, T* gradient) const {
    const T s = factor(x), along_x = slope_ * s * s * dot(gradient, x);
    for_each_vector<T>({0, width_}, [&](int64_t j, auto access) LSWM_INLINE {
      access.store(gradient + j, s * (access.load(gradient + j) - along_x * access.load(x + j)));
    });
  }

 private:
  T dot(const T* a, const T* b) const {
    Vector<T> sums{};
    for_each_vector<T>({0, width_}, [&](int64_t j, auto access) LSWM_INLINE {
      sums += access.load(a + j) * access.load(b + j);
    });
    return total<T>(sums);
  }

  const int64_t width_;
  const bool present_;
  T floor_ = 1, slope_ = 0;
};

}  // namespace lswm
