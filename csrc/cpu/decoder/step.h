// What the two decoders' steps share: their entry, the slots that run, and matrix products.
#pragma once

#include <algorithm>
#include <vector>

#include "../../common/decoder.h"
#include "../conv/elements.h"
#include "../memory.h"
#include "../threads.h"

namespace lswm::decoder {

using conv::Arithmetic;
using conv::in_vectors;
using conv::load;
using conv::store;

// Calls body(a value of that kind of element).
template <class Body>
void with_element(int64_t kind, Body body) {
  switch (kind) {
    case kFloat32:
      return body(float{});
    case kFloat64:
      return body(double{});
    case kBfloat16:
      return body(conv::Bf16{});
    case kFloat16:
      return body(conv::F16{});
  }
}

// Lists the slots that run, and gives the others their row of zeros in y.
template <class Element>
std::vector<int64_t> running_slots(int64_t slots, const uint8_t* active, Element* y,
                                   int64_t width) {
  std::vector<int64_t> running;
  running.reserve(slots);
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (!active || active[slot]) {
      running.push_back(slot);
    } else {
      std::fill_n(y + slot * width, width, Element{});
    }
  }
  return running;
}

// Less work than this takes less time than waking another thread.
inline Threads enough_for(Threads threads, int64_t multiply_adds) {
  return multiply_adds < 1 << 18 ? threads.alone() : threads;
}

constexpr int64_t in_whole_panels(int64_t outputs) { return ceil_div(outputs, kPanel) * kPanel; }

// sums[row] = matrix · inputs[row], in strips of outputs that threads can share out. The sums are
// written in whole panels.
template <class Element, class T = Arithmetic<Element>>
struct Product {
  const Element* panels;
  int64_t depth, outputs, rows;
  const T* inputs;
  int64_t input_stride;
  T* sums;
  int64_t sum_stride;

  static constexpr int kStripVectors = std::max(4, kPanel / kLanes<T>);
  static constexpr int kStrip = kStripVectors * kLanes<T>;

  static int64_t strips(int64_t outputs) { return ceil_div(outputs, kStrip); }

  // A strip's weights come from memory once, and then from cache for the later rows.
  void run(int64_t strip) const {
    int64_t row = 0;
    for (; row + 6 <= rows; row += 6) multiply<6>(strip, row);
    if (row + 4 <= rows) multiply<4>(strip, row), row += 4;
    if (row + 2 <= rows) multiply<2>(strip, row), row += 2;
    if (row < rows) multiply<1>(strip, row);
  }

 private:
  template <int kRows>
  void multiply(int64_t strip, int64_t row) const {
    constexpr int kColumns = 4 * kRows + 5 <= kVectorRegisters ? 4 : 2;
    const int64_t end = std::min((strip + 1) * kStrip, in_whole_panels(outputs));
    const T* const x = inputs + row * input_stride;
    for (int64_t first = strip * kStrip; first < end; first += kColumns * kLanes<T>) {
      // A column past the last output repeats the one before it.
      int64_t output[kColumns];
      const Element* weights[kColumns];
      LSWM_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        output[c] = std::min(first + c * kLanes<T>, end - kLanes<T>);
        weights[c] = panels + output[c] / kPanel * depth * kPanel + output[c] % kPanel;
      }
      Vector<T> totals[kRows][kColumns] = {};
      for (int64_t k = 0; k < depth; ++k) {
        Vector<T> w[kColumns];
        LSWM_UNROLL
        for (int c = 0; c < kColumns; ++c) w[c] = load(weights[c] + k * kPanel);
        LSWM_UNROLL
        for (int r = 0; r < kRows; ++r) {
          LSWM_UNROLL
          for (int c = 0; c < kColumns; ++c) totals[r][c] += w[c] * x[r * input_stride + k];
        }
      }
      LSWM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        LSWM_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          store(sums + (row + r) * sum_stride + output[c], totals[r][c]);
        }
      }
    }
  }
};

}  // namespace lswm::decoder
