// Threads that share each phase of a step. A phase can take under a microsecond, which is less than
// one of torch's parallel regions costs, so a crew stays inside one region for the whole sweep.
//
// The leader runs the time loop, and offers each helper its piece of a phase. After its own piece
// it takes back those that nobody has begun. So it never waits for a helper that the system has not
// scheduled, and a busy machine slows it only to the speed of one thread.
#pragma once

#include <atomic>
#include <thread>
#include <type_traits>
#include <vector>

#include "../memory.h"
#include "../threads.h"

namespace lswm {

class Crew {
 public:
  // Calls body(crew) on the leader of `size` threads.
  template <class Body>
  static void run(Threads threads, int64_t size, Body body) {
    std::vector<Mailbox> helpers(size - 1);
    threads.share(size, [&](Range members) {
      if (members.begin > 0) return helpers[members.begin - 1].serve();
      Crew crew(threads, helpers);
      body(crew);
    });
  }

  // Also after an exception.
  ~Crew() {
    for (Mailbox& helper : helpers_) helper.state = kDismissed;
  }

  bool is_alone() const { return helpers_.empty(); }
  void report_work(int64_t multiply_adds) { threads_.report_work(multiply_adds); }

  // Calls body(range) on pieces of 0..count, and returns when all have ended. Every thread then
  // sees what the others wrote. A helper gets the same piece each time, so its weights stay cached.
  template <class Body>
  void share(int64_t count, Body body) {
    const Range all{0, count};
    if (is_alone()) return body(all);
    const int64_t size = helpers_.size() + 1;
    for (int64_t i = 1; i < size; ++i) helpers_[i - 1].offer(body, all.piece(i, size));
    body(all.piece(0, size));
    for (Mailbox& helper : helpers_) helper.run_if_offered();
    for (Mailbox& helper : helpers_) helper.wait_until([](State now) { return now == kIdle; });
  }

 private:
  enum State : int32_t { kIdle, kOffered, kTaken, kDismissed };

  // One cache line holds all that a helper needs to begin, since each line costs a trip between
  // the cores.
  struct alignas(kCacheLine) Mailbox {
    alignas(8) char closure[32];
    void (*call)(void* closure, Range piece);
    Range piece;
    std::atomic<State> state{kIdle};

    template <class Body>
    void offer(const Body& body, Range range) {
      static_assert(sizeof body <= sizeof closure && std::is_trivially_destructible_v<Body>);
      new (closure) Body(body);
      call = [](void* stored, Range some) { (*static_cast<Body*>(stored))(some); };
      piece = range;
      state.store(kOffered, std::memory_order_release);
    }

    void run_if_offered() {
      State offered = kOffered;
      if (state != offered || !state.compare_exchange_strong(offered, kTaken)) return;
      call(closure, piece);
      state.store(kIdle, std::memory_order_release);
    }

    // Most waits are short. A long one gives the core to whoever needs it.
    template <class Condition>
    void wait_until(Condition holds) const {
      constexpr int64_t kSpins = 1 << 14;
      for (int64_t spins = 0; !holds(state.load(std::memory_order_acquire)); ++spins) {
        if (spins > kSpins) std::this_thread::yield();
      }
    }

    void serve() {
      while (state != kDismissed) {
        run_if_offered();
        wait_until([](State now) { return now == kOffered || now == kDismissed; });
      }
    }
  };

  Crew(Threads threads, std::vector<Mailbox>& helpers) : threads_(threads), helpers_(helpers) {}

  Threads threads_;
  std::vector<Mailbox>& helpers_;
};

}  // namespace lswm
