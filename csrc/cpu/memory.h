// Scratch memory, and hints about the caller's.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace lswm {

constexpr size_t kCacheLine = 64;

// A large output is fresh from the system, and faulting it in 4 KiB at a time can cost as much as
// computing it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Zeros, starting on a cache line. calloc leaves large blocks for their users' threads to fault in.
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) : block_(std::calloc(count * sizeof(T) + kCacheLine, 1)) {
    if (!block_) throw std::bad_alloc();
    prefer_huge_pages(block_.get(), count * sizeof(T));
  }

  T* data() const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(block_.get());
    return reinterpret_cast<T*>((address + kCacheLine - 1) & -kCacheLine);
  }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
};

}  // namespace lswm
