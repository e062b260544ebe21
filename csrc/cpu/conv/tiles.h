// Moves a tile between the caller's rows and a thread's scratch. There each position has a vector,
// and each channel has a lane. Channel-last rows already lie so, and others are transposed.
#pragma once

#include "elements.h"
#include "plan.h"

namespace lswm::conv {

// Some positions of one document, for as many channels as a vector has lanes, or fewer.
struct Tile {
  int64_t sample;
  Range document, own, channels;
};

template <class Element>
Element* address(const ConvRows& rows, const Tile& tile, int64_t position) {
  return static_cast<Element*>(rows.data) + tile.sample * rows.sample_stride +
         tile.channels.begin * rows.channel_stride + position * rows.position_stride;
}

// Lanes beyond the tile's channels become 0. Whole squares are written, so `to` needs room for one.
template <class Element, class T = Arithmetic<Element>>
void read_run(Vector<T>* to, const ConvRows& rows, const Tile& tile, Range run) {
  const Element* const from = address<Element>(rows, tile, run.begin);
  const int64_t channels = tile.channels.size();
  if (const int64_t stride = rows.position_stride; stride != 1) {
    if (channels == kLanes<T>) {
      for (int64_t t = 0; t < run.size(); ++t) to[t] = load(from + t * stride);
    } else {
      for (int64_t t = 0; t < run.size(); ++t) to[t] = load(from + t * stride, channels);
    }
    return;
  }
  const int64_t stride = rows.channel_stride;
  for (int64_t t = 0; t < run.size(); t += kLanes<T>) {
    if (channels == kLanes<T> && t + kLanes<T> <= run.size()) {
      transpose_square<T>([&](int j) LSWM_INLINE { return load(from + j * stride + t); },
                          [&](int j, Vector<T> values) LSWM_INLINE { to[t + j] = values; });
    } else {
      const int64_t count = std::min<int64_t>(kLanes<T>, run.size() - t);
      Vector<T> square[kLanes<T>];
      for (int j = 0; j < kLanes<T>; ++j)
        square[j] = j < channels ? load(from + j * stride + t, count) : Vector<T>{};
      transpose_square<T>([&](int j) LSWM_INLINE { return square[j]; },
                          [&](int j, Vector<T> values) LSWM_INLINE { to[t + j] = values; });
    }
  }
}

// to[0] is the first of `positions`. Beyond the document it holds zeros, or the row again.
template <class Element, class T = Arithmetic<Element>>
void read_tile(Vector<T>* to, const ConvRows& rows, const Tile& tile, Range positions, bool wraps) {
  const auto [first, last] = tile.document;
  for (int64_t t = positions.begin, count; t < positions.end; t += count, to += count) {
    if (!wraps && (t < first || t >= last)) {
      *to = Vector<T>{}, count = 1;
    } else {
      const int64_t begin = wraps ? (t % last + last) % last : t;
      count = std::min(positions.end - t, last - begin);
      read_run<Element>(to, rows, tile, {begin, begin + count});
    }
  }
}

// from[0] is the first of the tile's own positions. Whole squares are read.
template <class Element, class T = Arithmetic<Element>>
void write_tile(const ConvRows& rows, const Vector<T>* from, const Tile& tile) {
  Element* const to = address<Element>(rows, tile, tile.own.begin);
  const int64_t channels = tile.channels.size(), positions = tile.own.size();
  if (const int64_t stride = rows.position_stride; stride != 1) {
    if (channels == kLanes<T>) {
      for (int64_t t = 0; t < positions; ++t) store(to + t * stride, from[t]);
    } else {
      for (int64_t t = 0; t < positions; ++t) store(to + t * stride, from[t], channels);
    }
    return;
  }
  const int64_t stride = rows.channel_stride;
  for (int64_t t = 0; t < positions; t += kLanes<T>) {
    const auto source = [&](int j) LSWM_INLINE { return from[t + j]; };
    if (channels == kLanes<T> && t + kLanes<T> <= positions) {
      transpose_square<T>(
          source, [&](int j, Vector<T> values) LSWM_INLINE { store(to + j * stride + t, values); });
    } else {
      const int64_t count = std::min<int64_t>(kLanes<T>, positions - t);
      Vector<T> square[kLanes<T>];
      transpose_square<T>(source, [&](int j, Vector<T> values) LSWM_INLINE { square[j] = values; });
      for (int j = 0; j < channels; ++j) store(to + j * stride + t, square[j], count);
    }
  }
}

// Fetches the next tile while this one is computed, a square of one tensor at a time. A tile's
// cache lines lie too far apart for the processor to fetch them by itself.
template <class Element>
class UpcomingTile {
  static constexpr int kSide = kLanes<Arithmetic<Element>>;

 public:
  void add(const ConvRows& rows, const Tile& tile) {
    if (!rows.data) return;
    const int64_t across = rows.position_stride == 1 ? rows.channel_stride : rows.position_stride;
    tensors_[count_++] = {address<Element>(rows, tile, tile.own.begin), across,
                          kSide * rows.position_stride};
    left_ += ceil_div(tile.own.size(), kSide);
  }

  void divide_into(int64_t shares) { share_ = ceil_div(left_, shares); }

  LSWM_INLINE void request_share() {
    for (int squares = std::min(share_, left_); squares > 0; --squares, --left_) {
      Tensor& tensor = tensors_[turn_];
      const Element* line = tensor.next;
      LSWM_UNROLL
      for (int j = 0; j < kSide; ++j, line += tensor.across) __builtin_prefetch(line, 0, 2);
      tensor.next += tensor.along;
      if (++turn_ == count_) turn_ = 0;
    }
  }

 private:
  struct Tensor {
    const Element* next;
    int64_t across, along;  // from line to line of a square, and from square to square
  };

  Tensor tensors_[7];
  int count_ = 0, turn_ = 0, left_ = 0, share_ = 0;
};

}  // namespace lswm::conv
