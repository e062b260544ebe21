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
#include "frames.h"

namespace lswm::conv {

enum Operand { kZ, kG };
enum class Direction { kForward, kBackward };

// One row of the kernel and of the reverse kernel, or of their gradients. Either may be null.
template <class T>
struct Filter {
  T *kernel, *reverse_kernel;
};

// Fetches the next window's rows into L2 while this one is computed. A burst of requests would
// stall, so a form asks for a share of them at a time.
class Upcoming {
 public:
  template <class Element>
  void add(const Element* row, Range own) {
    if (!row || own.size() * sizeof(Element) > kLargest) return;
    const char* const first = reinterpret_cast<const char*>(row + own.begin);
    const size_t into_line = reinterpret_cast<uintptr_t>(first) % kCacheLine;
    rows_[count_++] = first;
    bytes_ = std::max<int64_t>(bytes_, into_line + own.size() * sizeof(Element));
  }

  void divide_into(int64_t shares) { share_ = ceil_div(bytes_, shares * kCacheLine) * kCacheLine; }

  LSWM_INLINE void request_share() {
    const int64_t begin = done_, end = std::min(done_ + share_, bytes_);
    for (int row = 0; row < count_; ++row) {
      for (int64_t at = begin; at < end; at += kCacheLine) {
        __builtin_prefetch(rows_[row] + at, 0, 2);
      }
    }
    done_ = end;
  }

 private:
  static constexpr size_t kLargest = 64 << 10;  // more would push the transform itself out of L2

  const char* rows_[7];
  int count_ = 0;
  int64_t bytes_ = 0, share_ = 0, done_ = 0;
};

// The arithmetic that is wanted for one window.
template <class T>
struct Step {
  const Window& window;
  Frame<T> z, g;
  T skip;
  bool output;  // f ∗ z
  bool dz;      // f ⋆ g
  bool df;      // z ⋆ g; z is then zero outside the window's own positions
};

}  // namespace lswm::conv
