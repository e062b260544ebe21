// Where a thread's part of a tensor lies at each moment.
#pragma once

#include "cuda/recurrence/place.cuh"
#include "cuda/recurrence/record.cuh"

namespace lswm {

// The tensor has kFields elements for each feature, and its width is rounded up to kWidthUnit.
//
// A block or a cluster has no time to spare, and moves an address along: it calls `advance` before
// each step. A grid has no registers to spare, and finds each address anew.
//
// Only y and dy lie in the order of time, `kInTime`, which is not a reversed head's order of steps.
template <class T, int kFields = 1, int kWidthUnit = 1, bool kInTime = false>
class Cursor {
 public:
  LSWM_DEVICE Cursor(const Sequence<T>& sequence, const Sizes& sizes, const Place& place,
                     int feature)
      : sequence_(sequence), sizes_(sizes), place_(place), feature_(feature) {
    const i64 before_first = kJumps ? 0 : kBackward ? sizes.steps : -1;
    address_ =
        reinterpret_cast<u64>(sequence.at(place.row, before_first, place.head) + feature * kFields);
  }

  LSWM_DEVICE void advance() {
    if constexpr (kJumps) return;
    address_ = kBackward ? address_ - sequence_.strides.step : address_ + sequence_.strides.step;
  }

  // Whether the tensor has the feature that lies `offset` after the cursor's.
  LSWM_DEVICE bool has(Moment when, int offset) const {
    const int zero = COOPERATIVE ? fresh_zero(when, sizes_) : 0;
    const int width = (int(sizes_.width) + kWidthUnit - 1) & -kWidthUnit;
    return sequence_.data && place_.has_row(when.turn + zero) && feature_ + offset + zero < width;
  }

  LSWM_DEVICE T* at(Moment when) const {
    if constexpr (!COOPERATIVE && !kJumps) return reinterpret_cast<T*>(address_);
    const u32 zero = COOPERATIVE ? fresh_zero(when, sizes_) : 0, step = when.step + zero;
    const u32 row = u32(place_.row) + when.turn * u32(sizes_.rows_per_turn) + zero;
    u32 time = kBackward ? u32(sizes_.steps) - 1 - step : step;
    if constexpr (kJumps) time = time_of(time, reversed_steps(row, zero));
    if constexpr (!COOPERATIVE)
      return reinterpret_cast<T*>(address_ + time * sequence_.strides.step);
    return sequence_.at(row, time, place_.head + zero) + (feature_ + zero) * kFields;
  }

 private:
  static constexpr bool kJumps = kInTime && kReverses;

  LSWM_DEVICE u32 reversed_steps(u32 row, u32 zero) const {
    if constexpr (!kTakesTurns) return place_.reversed_steps;
    const u32 any_row = min(row, u32(sizes_.rows) - 1);
    return sizes_.reversal.steps_of(any_row, place_.head + zero, sizes_.steps);
  }

  const Sequence<T>& sequence_;
  const Sizes& sizes_;
  const Place& place_;
  int feature_;
  u64 address_;
};

}  // namespace lswm
