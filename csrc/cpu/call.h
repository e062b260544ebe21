// One call of an entry point: it runs without the GIL, and ends early on Ctrl-C or lack of memory.
#pragma once

#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#include "float_mode.h"
#include "host.h"

namespace lswm {

// kKeep follows the calling thread, as torch's own operators do.
enum class Denormals { kFlush, kKeep };

class Call {
 public:
  using Clock = std::chrono::steady_clock;

  Call(const LswmHost& host, Denormals denormals)
      : host(host),
        mode_(denormals == Denormals::kFlush ? FloatMode::flushing() : callers_mode),
        python_thread_(host.release_gil()) {}

  LswmStatus finish() {
    host.acquire_gil(python_thread_);
    return status_;
  }

  // Runs body in the call's floating-point mode. An exception must not reach torch or Python, which
  // another compiler may have built, so it ends here and becomes the call's status.
  template <class Body>
  void guard(Body body) {
    const FloatMode mode(mode_);
    try {
      body();
    } catch (const std::bad_alloc&) {
      LswmStatus expected = kLswmDone;
      status_.compare_exchange_strong(expected, kLswmOutOfMemory);
    } catch (const Stopped&) {
    }
  }

  // Unwinds to the nearest `guard` if any thread has failed.
  void stop_if_failed() const {
    if (status_.load(std::memory_order_relaxed) != kLswmDone) throw Stopped();
  }

  // Lets Python run its signal handlers, if this is the calling thread and it is time to.
  void handle_signals() {
    if (!host.check_signals || !on_calling_thread() || status_ != kLswmDone) return;
    if (Clock::now() - last_check_ < kSignalInterval) return;
    const FloatMode unchanged(callers_mode);
    host.acquire_gil(python_thread_);
    if (host.check_signals() != 0) status_ = kLswmInterrupted;
    python_thread_ = host.release_gil();
    last_check_ = Clock::now();
  }

  bool on_calling_thread() const { return std::this_thread::get_id() == calling_thread_; }

  const LswmHost& host;
  const uint32_t callers_mode = FloatMode::current();

 private:
  struct Stopped {};

  // Taking the GIL from a busy Python thread costs 5 ms, so it is done rarely.
  static constexpr std::chrono::milliseconds kSignalInterval{200};

  const uint32_t mode_;
  void* python_thread_;
  const std::thread::id calling_thread_ = std::this_thread::get_id();
  Clock::time_point last_check_ = Clock::now();
  std::atomic<LswmStatus> status_{kLswmDone};
};

}  // namespace lswm
