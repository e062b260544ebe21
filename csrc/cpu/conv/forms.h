// What the two forms of the convolution, direct.h and spectral.h, have in common.
//
// A form holds one thread's scratch, and convolves a window at a time with one filter:
//   select             takes a bucket's size and reach
//   load_filter        takes the taps
//   frame              says where the caller is to put z or g
//   apply              does the arithmetic of a `Step`
//   result             says where f ∗ z or f ⋆ g then is
//   add_tap_gradients  hands over the sum of z ⋆ g since it was last called
#pragma once

#include "../memory.h"
#include "arguments.h"
#include "frames.h"

namespace lswm::conv {

enum Operand { kZ, kG };

// One row of the kernel and of the reverse kernel, or of their gradients. Either may be null.
template <class T>
struct Filter {
  T *kernel, *reverse_kernel;
};

// Fetches the next window's rows while this one is computed. A burst of requests would
// stall, so a form asks for a share of them at a time.
class Upcoming {
 public:
  template <class Element>
  void add(const Element* row, Range own) {
    const size_t bytes = own.size() * sizeof(Element);
    if (!row || bytes > kLargest) return;
    rows_[count_++] = reinterpret_cast<const char*>(row + own.begin);
    // A row that does not start on a cache line may end on one more.
    const size_t into_line = reinterpret_cast<uintptr_t>(row + own.begin) % kCacheLine;
    bytes_ = std::max<int64_t>(bytes_, into_line + bytes);
  }

  void spread_over_steps(int steps) { steps_ = steps; }

  // A form calls this for each step.
  void divide_into(int shares) {
    shares *= steps_;
    const uint32_t requests = count_ * ((bytes_ + kRequest - 1) / kRequest);
    share_ = (requests + shares - 1) / shares;
  }

  LSWM_INLINE void request_share() {
    int row = row_;
    uint32_t done = done_;
    for (int left = share_; left > 0 && row < count_; --left) {
      LSWM_UNROLL
      for (size_t at = 0; at < kRequest; at += kCacheLine) {
        __builtin_prefetch(rows_[row] + done + at);
      }
      if ((done += kRequest) >= bytes_) done = 0, ++row;
    }
    row_ = row, done_ = done;
  }

 private:
  static constexpr size_t kLargest = 64 << 10;  // more would push the transform itself out of L2
  static constexpr uint32_t kRequest = 4 * kCacheLine;

  const char* rows_[7];
  int count_ = 0, row_ = 0, share_ = 0, steps_ = 1;
  uint32_t bytes_ = 0, done_ = 0;  // of each row, and of `row_`
};

// The arithmetic that is wanted for one window.
template <class T>
struct Step {
  const Window& window;
  Frame<T> z, g;
  T skip;
  bool output = false;  // f ∗ z
  bool dz = false;      // f ⋆ g
  bool df = false;      // z ⋆ g; z is then zero outside the window's own positions
  // Where g depends on f ∗ z, one step keeps z in the form for the next step's df.
  bool keeps_z = false, z_is_kept = false;
};

}  // namespace lswm::conv
