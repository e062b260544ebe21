// One step of a convolution's slots. For `LongConv`, the rest of the layer follows in the same
// call, since on one row torch's three operations would take longer than all of this.
#include <cmath>

#include "../conv/epilogue.h"
#include "tiles.h"

namespace lswm::decoder {

namespace {

// Takes one input for a slot, and leaves the convolution's result in `sums`, before the post_gate.
template <class Element, class T = Arithmetic<Element>>
void take_input(const ConvStep& step, int64_t slot, T* sums) {
  const int64_t channels = step.channels, place = step.positions[slot]++ & (kChunk - 1);
  T* const now = static_cast<T*>(step.chunk) + (slot * kChunk + place) * channels;
  const Element* u = static_cast<const Element*>(step.u) + slot * step.u_stride;
  const Element* gate = static_cast<const Element*>(step.pre_gate);
  in_vectors<T>(channels, [&](int64_t h, int64_t n) {
    Vector<T> z = load(u + h, n);
    if (gate) z *= load(gate + slot * step.pre_gate_stride + h, n);
    store(sums + h, load(now + h, n));
    store(now + h, z, n);
  });
  for (int64_t delay = place; delay >= 0; --delay) {
    const T* taps = static_cast<const T*>(step.first_taps) + delay * channels;
    const T* inputs = now - delay * channels;
    in_vectors<T>(channels, [&](int64_t h, int64_t n) {
      store(sums + h, load(sums + h) + load(taps + h, n) * load(inputs + h, n));
    });
  }
}

template <class T>
void run_tiles(const ConvStep& step, const std::vector<int64_t>& slots, Threads threads) {
  for (const int64_t slot : slots) {
    if (step.positions[slot] % kChunk) continue;
    const int64_t work = TileAt(step.positions[slot], step.span).size * step.channels * kChunk;
    enough_for(threads, work).share(Tile<T>::groups(step), [&](Range groups) {
      const Tile<T> tile(step, slot);
      for (int64_t group = groups.begin; group < groups.end; ++group) tile.run(group);
    });
  }
}

// Advances these slots. Row i of `sums` takes the results of slots[i], and goes to finish(slot,
// row).
template <class Element, class T, class Finish>
void advance(const ConvStep& step, const std::vector<int64_t>& slots, T* sums, Threads threads,
             Finish finish) {
  const int64_t rows = slots.size(), stride = in_whole_panels(step.channels);
  enough_for(threads, rows * step.channels * kChunk).share(rows, [&](Range piece) {
    for (int64_t row = piece.begin; row < piece.end; ++row) {
      take_input<Element>(step, slots[row], sums + row * stride);
      finish(slots[row], sums + row * stride);
    }
  });
  run_tiles<T>(step, slots, threads);
}

template <class Element, class T = Arithmetic<Element>>
void convolve(const ConvStep& step, Threads threads) {
  Element* const y = static_cast<Element*>(step.y);
  const Element* gate = static_cast<const Element*>(step.post_gate);
  const std::vector<int64_t> slots = running_slots(step.slots, step.active, y, step.channels);
  const Buffer<T> sums(slots.size() * in_whole_panels(step.channels));
  advance<Element>(step, slots, sums.data(), threads, [&](int64_t slot, const T* row) {
    in_vectors<T>(step.channels, [&](int64_t h, int64_t n) {
      Vector<T> result = load(row + h);
      if (gate) result *= load(gate + slot * step.post_gate_stride + h, n);
      store(y + slot * step.channels + h, result, n);
    });
  });
}

inline Vector<float> sigmoid(Vector<float> a) {
  const Vector<float> decay = power_of_two((a < 0.0f ? a : -a) * conv::kLog2E);
  const Vector<float> larger = reciprocal(1.0f + decay);
  return a < 0.0f ? decay * larger : a == a ? larger : a;
}

inline Vector<double> sigmoid(Vector<double> a) {
  for (int lane = 0; lane < kLanes<double>; ++lane) a[lane] = 1 / (1 + std::exp(-a[lane]));
  return a;
}

// y = glu(linear(gelu(convolution))).
template <class Element, class T = Arithmetic<Element>>
void long_conv(const LongConvStep& layer, Threads threads) {
  const ConvStep& step = layer.conv;
  const int64_t outputs = layer.outputs, channels = step.channels;
  const int64_t input_stride = in_whole_panels(channels), sum_stride = in_whole_panels(2 * outputs);
  Element* const y = static_cast<Element*>(step.y);
  const std::vector<int64_t> slots = running_slots(step.slots, step.active, y, outputs);
  const int64_t rows = slots.size();
  const Buffer<T> scratch(rows * (input_stride + sum_stride));
  T *const inputs = scratch.data(), *const sums = inputs + rows * input_stride;

  advance<Element>(step, slots, inputs, threads,
                   [&](int64_t, T* row) { conv::Epilogue<T>{kConvGelu, 0}.apply(row, channels); });
  const Element* panels = static_cast<const Element*>(layer.panels);
  const Product<Element> product{panels, channels,     2 * outputs, rows,
                                 inputs, input_stride, sums,        sum_stride};
  enough_for(threads, rows * channels * 2 * outputs)
      .share(product.strips(2 * outputs), [&](Range strips) {
        for (int64_t strip = strips.begin; strip < strips.end; ++strip) product.run(strip);
      });
  const Element* bias = static_cast<const Element*>(layer.bias);
  for (int64_t row = 0; row < rows; ++row) {
    in_vectors<T>(outputs, [&](int64_t j, int64_t n) {
      const auto result = [&](int64_t at) {
        return load(sums + row * sum_stride + at, n) + load(bias + at, n);
      };
      store(y + slots[row] * outputs + j, result(j) * sigmoid(result(outputs + j)), n);
    });
  }
}

}  // namespace

// A whole row may be tiny, so denormals are kept, as in `fft_conv`.

extern "C" LSWM_EXPORT LswmStatus conv_step(const ConvStep* step, const LswmHost* host) {
  const auto body = [&](Threads threads) {
    with_element(step->element, [&](auto element) { convolve<decltype(element)>(*step, threads); });
  };
  return run_kernel(*host, body, Denormals::kKeep);
}

extern "C" LSWM_EXPORT LswmStatus long_conv_step(const LongConvStep* step, const LswmHost* host) {
  const auto body = [&](Threads threads) {
    with_element(step->conv.element,
                 [&](auto element) { long_conv<decltype(element)>(*step, threads); });
  };
  return run_kernel(*host, body, Denormals::kKeep);
}

}  // namespace lswm::decoder
