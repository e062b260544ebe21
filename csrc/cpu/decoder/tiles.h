// The tiles of a convolution's decoder. lswm_kernels/conv/decoder/rings.py describes the rings.
#pragma once

#include <optional>

#include "../conv/fft.h"
#include "step.h"

namespace lswm::decoder {

// One slot's tile, for as many channels at a time as a vector has lanes.
template <class T>
class Tile {
  using V = Vector<T>;
  static constexpr int kSide = kLanes<T>;

 public:
  Tile(const ConvStep& step, int64_t slot)
      : step_(step),
        at_(step.positions[slot], step.span),
        chunk_(static_cast<T*>(step.chunk) + slot * kChunk * step.channels),
        ring_(static_cast<T*>(step.ring) + slot * step.channels * step.span),
        scratch_(2 * at_.size + kSide) {
    if (at_.size >= conv::kLeafSize<T>) fft_.emplace(at_.size);
  }

  static int64_t groups(const ConvStep& step) { return ceil_div(step.channels, kSide); }

  void run(int64_t group) const {
    const int64_t first = group * kSide, count = std::min<int64_t>(kSide, step_.channels - first);
    T* const rows = ring_ + first * step_.span;
    for (int64_t j = 0; j < kChunk; j += kSide) {
      move_square(chunk_ + j * step_.channels + first, step_.channels, kSide,
                  rows + at_.from + at_.size - kChunk + j, step_.span, count);
    }
    for (int64_t i = 0; i < count; ++i) {
      T* const row = rows + i * step_.span;
      const int64_t filter = (first + i) / (step_.channels / step_.filters);
      fft_ ? share_by_fft(row + at_.from, filter) : share_directly(row + at_.from, filter);
      for (int64_t j = 0; j < at_.size; j += kSide) {
        const V share = load(scratch_.data() + j);
        store(row + at_.to + j, at_.overwrites ? share : share + load(row + at_.to + j));
      }
    }
    for (int64_t j = 0; j < kChunk; j += kSide) {
      move_square(rows + at_.to + j, step_.span, count, chunk_ + j * step_.channels + first,
                  step_.channels, kSide);
    }
  }

 private:
  // Transposes `from_rows` rows into `to_rows` rows. Both are at most kSide.
  static void move_square(const T* from, int64_t from_stride, int64_t from_rows, T* to,
                          int64_t to_stride, int64_t to_rows) {
    V square[kSide] = {};
    for (int64_t i = 0; i < from_rows; ++i) square[i] = load(from + i * from_stride, to_rows);
    transpose(square);
    for (int64_t i = 0; i < to_rows; ++i) store(to + i * to_stride, square[i], from_rows);
  }

  // Both of these leave in the scratch what the inputs add to as many later outputs.

  void share_directly(const T* inputs, int64_t filter) const {
    static_assert(conv::kLeafSize<T> <= 128, "filters.py pads the taps to this many");
    constexpr int kVectors = kChunk / kSide;
    const T* const taps = static_cast<const T*>(step_.taps) + filter * step_.tap_count + at_.size;
    for (int64_t first = 0; first < at_.size; first += kChunk) {
      V sums[kVectors] = {};
      for (int64_t i = 0; i < at_.size; ++i) {
        LSWM_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[v] += inputs[i] * load(taps + first - i + v * kSide);
      }
      LSWM_UNROLL
      for (int v = 0; v < kVectors; ++v) store(scratch_.data() + first + v * kSide, sums[v]);
    }
  }

  void share_by_fft(const T* inputs, int64_t filter) const {
    // The imaginary parts start a vector later, so that the two do not share their cache sets.
    T *const re = scratch_.data(), *const im = re + at_.size + kSide;
    const conv::Signal<T> signal{re, im, true, true, true};
    const T* spectrum =
        static_cast<const T*>(step_.spectra) + 2 * (filter * 2 * step_.span + at_.size);
    std::copy_n(inputs, at_.size, re);
    fft_->for_each_leaf({signal}, [&](int64_t leaf) {
      conv::Leaf<T> f;  // the stored points are pairs in the tree's order
      LSWM_UNROLL
      for (int j = 0; j < conv::kLeafVectors; ++j) {
        const T* const stored = spectrum + 2 * (leaf * conv::kLeafSize<T> + j * kSide);
        f.at[j] = {load(stored), load(stored + kSide)};
        unzip(f.at[j].re, f.at[j].im);
      }
      fft_->arrange(f);
      conv::Leaf<T> x = fft_->finish(signal, leaf);
      LSWM_UNROLL
      for (int j = 0; j < conv::kLeafVectors; ++j) x.at[j] = x.at[j] * f.at[j];
      fft_->start_inverse(x, signal, leaf);
    });
  }

  const ConvStep& step_;
  const TileAt at_;
  T *const chunk_, *const ring_;
  const Buffer<T> scratch_;
  std::optional<conv::Fft<T>> fft_;
};

}  // namespace lswm::decoder
