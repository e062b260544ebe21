// Flushing denormals, on the processors that need it.
#pragma once

#include <cstdint>
#include <optional>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lswm {

// Sets this thread's floating-point mode until the end of the scope.
class FloatMode {
 public:
  explicit FloatMode(uint32_t mode) : before_(current()) { set(mode); }
  ~FloatMode() { set(before_); }

  // Gradients decay into denormals after a few hundred steps, and x86 computes those slowly.
  static uint32_t flushing() { return current() | kFlush; }

#if defined(__x86_64__)
  static uint32_t current() { return _mm_getcsr(); }

 private:
  static constexpr uint32_t kFlush = 0x8040;  // flush-to-zero and denormals-are-zero
  static void set(uint32_t mode) { _mm_setcsr(mode); }
#else
  static uint32_t current() { return 0; }

 private:
  static constexpr uint32_t kFlush = 0;
  static void set(uint32_t) {}
#endif
  const uint32_t before_;
};

// Flushes denormals until the end of the scope, if asked to.
class Flushing {
 public:
  explicit Flushing(bool wanted) {
    if (wanted) mode_.emplace(FloatMode::flushing());
  }

 private:
  std::optional<FloatMode> mode_;
};

}  // namespace lswm
