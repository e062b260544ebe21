// Spreads the next step's memory traffic over this step's products, which touch only the caches.
#pragma once

#include <vector>

#include "../memory.h"
#include "products.h"

namespace lswm {

// Holds runs of `width` elements. A burst of requests would stall, so each tile makes a few.
template <class T>
class Prefetcher {
 public:
  Prefetcher(int64_t width, int64_t tiles_per_step) : width_(width), tiles_(tiles_per_step) {}

  void clear() { runs_.clear(), next_ = 0; }

  // Adds `count` runs that lie `stride` apart, unless their tensor is absent.
  void add(const T* first, int count = 1, int64_t stride = 0) {
    for (int i = 0; first && i < count; ++i) runs_.push_back(first + i * stride);
    per_tile_ = ceil_div(runs_.size(), tiles_);
  }

  LSWM_INLINE void request_some() {
    for (const size_t end = std::min(next_ + per_tile_, runs_.size()); next_ < end; ++next_) {
      for (int64_t j = 0; j < width_; j += kCacheLine / sizeof(T)) {
        __builtin_prefetch(runs_[next_] + j, 0, kToSecondLevel);
      }
    }
  }

 private:
  static constexpr int kToSecondLevel = 2;

  const int64_t width_, tiles_;
  std::vector<const T*> runs_;
  size_t next_ = 0, per_tile_ = 0;
};

}  // namespace lswm
