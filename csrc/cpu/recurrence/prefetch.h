// Spreads the next step's memory traffic over this step's products, which touch only the caches.
#pragma once

#include <vector>

#include "panels.h"

namespace lswm {

// Some rows of the caller's tensors, each as long as the head is wide. A tile requests one panel of
// each for every panel that it multiplies, because a burst of requests would stall it.
template <class T>
struct RowsAhead {
  const T *const *begin, *const *end;

  LSWM_INLINE void request_panel(int64_t feature) const {
    constexpr int kForReading = 0, kToSecondLevel = 2;
    for (const T* const* row = begin; row < end; ++row) {
#pragma GCC unroll 2
      for (size_t j = 0; j < kPanel<T>; j += kCacheLine / sizeof(T)) {
        __builtin_prefetch(*row + feature + j, kForReading, kToSecondLevel);
      }
    }
  }
};

// Collects the rows that the next step needs, and deals them out to this step's tiles.
template <class T>
class Prefetcher {
 public:
  void clear() { rows_.clear(), next_ = 0; }

  // Adds `count` rows that lie `stride` apart, unless their tensor is absent.
  void add(const T* first, int count = 1, int64_t stride = 0) {
    for (int i = 0; first && i < count; ++i) rows_.push_back(first + i * stride);
  }

  void spread_over(int64_t tiles) { per_tile_ = tiles ? ceil_div(rows_.size(), tiles) : 0; }

  RowsAhead<T> next_share() {
    if (rows_.empty()) return {};  // writes nothing, so that a crew may share an empty one
    const size_t first = next_;
    next_ = std::min(first + per_tile_, rows_.size());
    return {rows_.data() + first, rows_.data() + next_};
  }

 private:
  std::vector<const T*> rows_;
  size_t next_ = 0, per_tile_ = 0;
};

}  // namespace lswm
