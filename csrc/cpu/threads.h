// Running a kernel on torch's threads.
#pragma once

#include "call.h"
#include "simd.h"

namespace lswm {

// Passed by value, so that each thread counts its own work.
class Threads {
 public:
  explicit Threads(Call& call) : call_(&call), parallel_(call.host.parallel_for) {}

  // For work inside a piece of `share`: it stays on the thread that has the piece.
  Threads alone() const {
    Threads result(*call_);
    result.parallel_ = false;
    return result;
  }

  // Calls body(range) on one piece of 0..count for each thread, and returns when all have ended.
  template <class Body>
  void share(int64_t count, Body body) const {
    if (!parallel_ || count == 1) return body(Range{0, count});
    run_pieces(count, [&](Range piece) { call_->guard([&] { body(piece); }); });
  }

  // Like `share`, for pieces that may take seconds. Only the calling thread can notice Ctrl-C, so
  // after its own piece it keeps watch until the others have ended.
  template <class Body>
  void share_long(int64_t count, Body body) const {
    if (!parallel_ || count == 1) return body(Range{0, count});
    std::atomic<int64_t> unfinished{count};
    run_pieces(count, [&](Range piece) {
      call_->guard([&] { body(piece); });
      unfinished -= piece.size();
      if (call_->on_calling_thread()) watch_until_zero(unfinished);
    });
  }

  // Long loops call this as they go. It unwinds after Ctrl-C, or when another thread has failed.
  void report_work(int64_t multiply_adds) {
    work_until_check_ -= multiply_adds;
    if (work_until_check_ > 0) return;
    work_until_check_ = kWorkBetweenChecks;
    call_->handle_signals();
    call_->stop_if_failed();
  }

 private:
  static constexpr int64_t kWorkBetweenChecks = 1 << 18;  // enough to hide reading the clock

  template <class Body>
  void run_pieces(int64_t count, Body body) const {
    const auto run = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Body*>(context))(Range{begin, end});
    };
    // torch may start its threads here, and they would keep this thread's mode for good.
    const FloatMode unchanged(call_->callers_mode);
    if (call_->host.parallel_for(0, count, 1, run, &body) != 0) throw std::bad_alloc();
    call_->stop_if_failed();
  }

  // Most waits are short, and a sleep would lengthen those.
  void watch_until_zero(const std::atomic<int64_t>& unfinished) const {
    using namespace std::chrono_literals;
    const auto start = Call::Clock::now();
    while (unfinished > 0) {
      call_->handle_signals();
      Call::Clock::now() - start < 1ms ? std::this_thread::yield()
                                       : std::this_thread::sleep_for(100us);
    }
  }

  Call* call_;
  bool parallel_;
  int64_t work_until_check_ = 0;
};

// The body of every entry point: calls body(threads).
template <class Body>
LswmStatus run_kernel(const LswmHost& host, Body body, Denormals denormals = Denormals::kFlush) {
  Call call(host, denormals);
  call.guard([&] { body(Threads(call)); });
  return call.finish();
}

}  // namespace lswm
