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

template <class AnyWindow>
LSWM_DEVICE void store_activated(const AnyWindow& window, const typename AnyWindow::Points& a,
                                 const Gated<ELEMENT>& to) {
  window.store(a, to, [](float value) { return activate(value).value; });
}

// a becomes σ′(a) times `factor`, and zero where other windows own the position.
template <class AnyWindow, class T>
LSWM_DEVICE void scale_slopes(const AnyWindow& window, typename AnyWindow::Points& a,
                              const Gated<T>& factor) {
  window.each_value(a, [](float& value) { value = activate(value).slope; });
  window.template load<true, true>(a, factor);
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
    if (!WRITES_G || y.rows.data) store_activated(window, x, y);
    if (WRITES_G && g.rows.data) {
      scale_slopes(window, x, Gated<ELEMENT>{y.gate});
      window.store(x, g);
    }
  }
};

}  // namespace lswm::conv
