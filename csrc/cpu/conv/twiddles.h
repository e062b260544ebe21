// The transform's roots of unity, worked out in double and rounded once.
//
// The transform factors X^M − i down a tree. A node X^2m − w² has the children X^m − w and X^m + w,
// and w is its twiddle. Node n's children are numbered 2n and 2n + 1. If M is an odd factor f times
// a power of two, the tree starts from f nodes, numbered f to 2f − 1. A node's twiddle does not
// depend on M, so one table serves every size with that odd factor.
#pragma once

#include <cmath>
#include <memory>
#include <mutex>
#include <vector>

#include "../memory.h"

namespace lswm::conv {

constexpr int kLargestOddFactor = 5;
constexpr double kFullTurn = 6.283185307179586477;

constexpr int64_t odd_factor(int64_t size) { return size / (size & -size); }

// Starting node f + k is X^m − ρ, where ρ^f = i. This is ρ's angle in turns.
constexpr double starting_angle(int64_t factor, int64_t k) { return (0.25 + k) / factor; }

template <class T>
class Twiddles {
 public:
  // A table that covers transforms of this size. The largest so far is kept for later calls.
  static std::shared_ptr<const Twiddles> covering(int64_t size) {
    static std::mutex mutex;
    static std::shared_ptr<const Twiddles> kept[kLargestOddFactor + 1];
    const std::lock_guard<std::mutex> lock(mutex);
    auto& table = kept[odd_factor(size)];
    if (!table || table->size_ < size) table = std::make_shared<const Twiddles>(size);
    return table;
  }

  explicit Twiddles(int64_t size) : size_(size), re_(size), im_(size) {
    const int64_t factor = odd_factor(size);
    std::vector<double> angles(size);  // of each node's twiddle, in turns
    for (int64_t node = factor; node < size; ++node) {
      const double squared = node < 2 * factor ? starting_angle(factor, node - factor)
                                               : angles[node / 2] + node % 2 * 0.5;
      angles[node] = squared / 2;
      re_.data()[node] = std::cos(kFullTurn * angles[node]);
      im_.data()[node] = std::sin(kFullTurn * angles[node]);
    }
    for (int64_t k = 0; k < factor; ++k) {
      for (int64_t n = 0; n < factor; ++n) {
        powers_re[k][n] = std::cos(kFullTurn * starting_angle(factor, k) * n);
        powers_im[k][n] = std::sin(kFullTurn * starting_angle(factor, k) * n);
      }
    }
  }

  // By node.
  const T* re() const { return re_.data(); }
  const T* im() const { return im_.data(); }

  // [k][n] is the n-th power of starting node k's ρ.
  T powers_re[kLargestOddFactor][kLargestOddFactor],
      powers_im[kLargestOddFactor][kLargestOddFactor];

 private:
  int64_t size_;
  Buffer<T> re_, im_;
};

}  // namespace lswm::conv
