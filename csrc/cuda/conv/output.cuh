// What becomes of f ∗ z once a team holds it: the bias, the activation, the gate and the store.
#pragma once

#include "cuda/conv/activation.cuh"
#include "cuda/conv/window.cuh"

namespace lswm::conv {

// f ∗ z becomes a.
template <class AnyWindow>
LSWM_DEVICE void add_bias(const AnyWindow& window, typename AnyWindow::Points& x,
                          const float* bias) {
  const float own = bias_of(bias, window.channel());
  if (kBiased) window.each_value(x, [own](float& value) { value += own; });
}

// With WRITES_G, this is the first half of a backward pass whose windows cannot work out all the g
// that they read. Then y is post_gate's gradient, with dy as its gate, and y or g may be absent.
struct Output {
  Gated<ELEMENT> y;
  const float* bias;
  Gated<float, ELEMENT> g;

  template <class AnyWindow>
  LSWM_DEVICE void take(const AnyWindow& window, typename AnyWindow::Points& x) const {
    add_bias(window, x, bias);
    if constexpr (WRITES_G) {
      window.store_both(x, y, g, [](float a) { return activate(a); });
    } else {
      window.each_value(x, [](float& a) { a = activate(a).value; });
      window.store(x, y);
    }
  }
};

}  // namespace lswm::conv
