// Moves a filter's taps, or their gradients, between memory and a team's registers.
//
// The impulse response is a row of 2M values. It starts with the kernel, whose first tap carries
// skip. It ends with the reverse kernel, backwards and negated, because X^−j = −X^(2M − j).
#pragma once

#include "cuda/conv/complex.cuh"

namespace lswm::conv {

// A [filters, length] tensor whose last stride is 1. Absent if its length is 0.
struct TapRows {
  float* data;
  i64 stride, length;
};

struct Taps {
  TapRows kernel, reverse, skip;
};

// The taps as each channel sees them.
struct ChannelTaps {
  Taps taps;
  i64 sharers, skip_sharers;  // the channels that use each row of the kernels, and of the skip
};

// The weight of the position `lag` before an output, or 0. It leaves out the skip.
LSWM_DEVICE float tap_at(const Taps& taps, u32 filter, int lag) {
  const auto read = [filter](const TapRows& rows, int index) {
    return index < rows.length ? load_global(rows.data + filter * rows.stride + index) : 0.0f;
  };
  return lag < 0 ? read(taps.reverse, -1 - lag) : read(taps.kernel, lag);
}

LSWM_DEVICE float skip_of(const Taps& taps, u32 row) {
  return taps.skip.length ? load_global(taps.skip.data + row * taps.skip.stride) : 0.0f;
}

// Place is as for `Window`.
template <class Place>
class Response {
  using Points = Complex[Place::kPoints];

 public:
  LSWM_DEVICE Response(const Taps& taps, int filter, int first)
      : Response(taps, filter, filter, first) {}

  LSWM_DEVICE Response(const Taps& taps, int filter, int skip_row, int first)
      : kernel_(taps.kernel.data + filter * taps.kernel.stride + first),
        reverse_(taps.reverse.data + filter * taps.reverse.stride + (kLast - first)),
        skip_(first == 0 && taps.skip.length ? taps.skip.data + skip_row * taps.skip.stride
                                             : nullptr),
        kernel_end_(taps.kernel.length - first),
        reverse_begin_(kLast + 1 - taps.reverse.length - first) {}

  LSWM_DEVICE void load(Points& x) const {
#pragma unroll
    for (int j = 0; j < Place::kPoints; ++j) {
      x[j] = {read(Place::offset(j)), read(Place::kHalf + Place::offset(j))};
    }
    if (skip_) x[0].re += load_global(skip_);
  }

  LSWM_DEVICE void store(const Points& x) const {
#pragma unroll
    for (int j = 0; j < Place::kPoints; ++j) {
      write(Place::offset(j), x[j].re);
      write(Place::kHalf + Place::offset(j), x[j].im);
    }
    if (skip_) store_global(skip_, x[0].re);
  }

 private:
  static constexpr int kLast = 2 * Place::kHalf - 1;

  LSWM_DEVICE float read(int offset) const {
    const float behind = offset < kernel_end_ ? load_global(kernel_ + offset) : 0.0f;
    const float ahead = offset >= reverse_begin_ ? load_global(reverse_ - offset) : 0.0f;
    return behind - ahead;
  }

  LSWM_DEVICE void write(int offset, float value) const {
    if (offset < kernel_end_) store_global(kernel_ + offset, value);
    if (offset >= reverse_begin_) store_global(reverse_ - offset, -value);
  }

  float *kernel_, *reverse_, *skip_;
  int kernel_end_, reverse_begin_;  // as offsets from the thread's first position
};

}  // namespace lswm::conv
