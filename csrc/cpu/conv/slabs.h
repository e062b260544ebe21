// Rows whose channels lie side by side, as in the transpose of a layer's [B, L, H] input.
//
// The kernels read along rows. So such a call goes through in slabs of a few channels, which are
// transposed into scratch that stays in cache, and whose results are transposed back.
#pragma once

#include "job.h"

namespace lswm::conv {

// to[column][row] = from[row][column]
template <class Element>
void transpose_matrix(Element* to, int64_t to_stride, const Element* from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
  using T = Arithmetic<Element>;
  in_vectors<T>(rows, [&](int64_t row, int64_t height) LSWM_INLINE {
    in_vectors<T>(columns, [&](int64_t column, int64_t width) LSWM_INLINE {
      Packed<Element> square[kLanes<T>] = {};
      if (height == kLanes<T> && width == kLanes<T>) {
        LSWM_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
          square[i] = load_packed(from + (row + i) * from_stride + column, kLanes<T>);
        }
        transpose(square);
        LSWM_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
          store_packed(to + (column + i) * to_stride + row, square[i], kLanes<T>);
        }
      } else {
        for (int64_t i = row; i < row + height; ++i) {
          for (int64_t j = column; j < column + width; ++j) {
            to[j * to_stride + i] = from[i * from_stride + j];
          }
        }
      }
    });
  });
}

template <class Element>
class Slabs {
  using T = Arithmetic<Element>;

 public:
  Slabs(const Arguments& arguments, const Plan& plan) : whole_(arguments), plan_(plan) {}

  void run(Threads threads) {
    const ConvCall& call = whole_.call;
    int64_t transposed = 0;
    for_each_tensor(whole_, [&](ConvRows& rows, bool) { transposed += is_channel_last(rows); });
    if (!transposed) return Job<Element>(whole_, plan_).run(threads);

    const int64_t width = slab_width(), each = width * call.batch * pitch();
    const Buffer<Element> scratch(transposed * each);
    for (int64_t first = 0; first < call.channels; first += width) {
      Arguments slab = channels({first, std::min(first + width, call.channels)});
      std::vector<Staged> inputs, outputs;
      Element* next = scratch.data();
      for_each_tensor(slab, [&](ConvRows& rows, bool is_output) {
        if (!is_channel_last(rows)) return;
        (is_output ? outputs : inputs).push_back({rows, next});
        rows = {std::exchange(next, next + each), pitch(), call.batch * pitch(), 1};
      });
      exchange<true>(inputs, slab.call.channels, threads);
      Job<Element>(slab, plan_).run(threads);
      exchange<false>(outputs, slab.call.channels, threads);
    }
  }

 private:
  static constexpr int64_t kSlabBytes = 1 << 20;  // for each thread
  static constexpr int64_t kLineElements = kCacheLine / sizeof(Element);
  static constexpr int64_t kStretch = 64;  // positions that are transposed together

  struct Staged {
    ConvRows callers;
    Element* scratch;  // [channels, B, pitch]
  };

  template <class Visit>
  static void for_each_tensor(Arguments& arguments, Visit visit) {
    ConvOperands &in = arguments.call.operands, &out = arguments.gradients;
    for (ConvRows* rows : {&in.u, &in.pre_gate, &in.post_gate}) visit(*rows, false);
    for (ConvRows* rows : {&out.u, &out.pre_gate, &out.post_gate}) visit(*rows, true);
    visit(arguments.y, arguments.direction == Direction::kForward);
  }

  // An odd number of cache lines spreads the scratch's rows over the cache's sets.
  int64_t pitch() const {
    const int64_t length = whole_.call.length;
    return length < 4 * kLineElements ? length
                                      : (ceil_div(length, kLineElements) | 1) * kLineElements;
  }

  // Whole cache lines of channels, whole filters, and a filter for each thread.
  int64_t slab_width() const {
    const ConvCall& call = whole_.call;
    const int64_t unit = std::lcm(2 * kLineElements, call.channels / call.filters);
    const int64_t fitting = call.threads * kSlabBytes / (call.batch * pitch() * sizeof(Element));
    return std::min(call.channels, ceil_div(std::max(fitting, call.threads), unit) * unit);
  }

  // The same call, on these channels alone.
  Arguments channels(Range range) const {
    Arguments slab = whole_;
    const int64_t sharers = whole_.call.channels / whole_.call.filters;
    slab.call.channels = range.size(), slab.call.filters = range.size() / sharers;
    for_each_tensor(slab, [&](ConvRows& rows, bool) {
      advance<Element>(rows.data, range.begin * rows.channel_stride);
    });
    for (ConvOperands* operands : {&slab.call.operands, &slab.gradients}) {
      for (ConvTaps* taps : {&operands->kernel, &operands->reverse_kernel}) {
        advance<T>(taps->data, range.begin / sharers * taps->stride);
      }
      for (ConvScalars* scalars : {&operands->skip, &operands->bias}) {
        const int64_t channels_each = scalars->size == whole_.call.channels ? 1 : sharers;
        advance<T>(scalars->data, range.begin / channels_each * scalars->stride);
        scalars->size = range.size() / channels_each;
      }
    }
    return slab;
  }

  template <class Value>
  static void advance(void*& data, int64_t count) {
    if (data) data = static_cast<Value*>(data) + count;
  }

  template <bool kInwards>
  void exchange(const std::vector<Staged>& tensors, int64_t channels, Threads threads) const {
    const int64_t length = whole_.call.length, stretches = ceil_div(length, kStretch);
    const int64_t row_pitch = pitch(), channel_pitch = whole_.call.batch * row_pitch;
    for (const Staged& tensor : tensors) {
      threads.share(whole_.call.batch * stretches, [&](Range pieces) {
        const ConvRows& rows = tensor.callers;
        for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
          const int64_t sample = piece / stretches, begin = piece % stretches * kStretch;
          const int64_t count = std::min(kStretch, length - begin);
          Element* const staged = tensor.scratch + sample * row_pitch + begin;
          Element* const callers = static_cast<Element*>(rows.data) + sample * rows.sample_stride +
                                   begin * rows.position_stride;
          // Positions lie too far apart for the processor to prefetch them by itself.
          for (int64_t i = kStretch; i < std::min(2 * kStretch, length - begin); ++i) {
            for (int64_t j = 0; j < channels; j += kLineElements) {
              __builtin_prefetch(callers + i * rows.position_stride + j, 0, 2);
            }
          }
          if (kInwards) {
            transpose_matrix(staged, channel_pitch, callers, rows.position_stride, count, channels);
          } else {
            transpose_matrix(callers, rows.position_stride, staged, channel_pitch, channels, count);
          }
        }
      });
    }
  }

  Arguments whole_;
  const Plan& plan_;
};

}  // namespace lswm::conv
