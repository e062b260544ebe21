// Finds races by the causality order of the PTX manual's memory model, whatever the schedule.
//
// A warp has one clock for all its lanes. So a release by some of them covers only what the warp
// did before its lanes last met, and an acquire by some counts only once they meet again.
#pragma once

#include "machine.h"

inline u32 epoch(const Warp& warp) { return warp.clock.of(warp.agent); }

inline const Clock& release(Step& s) {
  if (s.lanes == kWholeWarp) s.warp.clock.raise(s.warp.agent, epoch(s.warp) + 1);
  return s.warp.clock;
}

inline void acquire(Step& s, Scope scope) {
  Clock& clock = s.lanes == kWholeWarp ? s.warp.clock : s.warp.acquired;
  for (int within = kBlock; within <= scope; ++within) clock.join(s.warp.observed[within]);
}

// The lanes of a warp meet at `bar.warp.sync`, and at every larger barrier.
inline void meet(Step& s) {
  s.warp.clock.join(s.warp.acquired);
  s.warp.met = release(s).of(s.warp.agent);
}

inline bool ordered(const Step& s, const Access& earlier, Lanes lanes) {
  const u32 agent = earlier.agent - s.grid.first_agent;
  if (agent != s.warp.agent) return earlier.epoch < s.warp.clock.of(agent);
  return earlier.epoch < s.warp.met || (earlier.lanes == lanes && earlier.epoch <= epoch(s.warp));
}

inline void check_order(Step& s, const std::vector<Access>& earlier, const Access& now,
                        const char* kind) {
  for (const Access& other : earlier) {
    const bool morally_strong = now.strong && now.strong == other.strong;
    if (other.bytes & now.bytes && !morally_strong && !ordered(s, other, now.lanes)) {
      throw Fault(std::string("race: nothing orders this after the ") + kind + other.by->text);
    }
  }
}

inline void note_read(Step& s, History& history, const Access& now) {
  check_order(s, history.writes, now, "write ");
  // A warp's recent read of the same bytes is replaced or extended, to keep the list short.
  auto& reads = history.reads;
  for (auto own = reads.rbegin(); own != reads.rend() && own - reads.rbegin() < 16; ++own) {
    if (own->agent != now.agent || own->bytes != now.bytes || own->strong != now.strong) continue;
    if (ordered(s, *own, now.lanes)) return void(*own = now);
    if (own->epoch == now.epoch) return void(own->lanes |= now.lanes);
  }
  reads.push_back(now);
}

// Whether a strong read may miss the last relaxed store, and return what that replaced.
//
// A protocol with flags in its data copes with those two values. A third would pass for fresh data,
// so the store before the last must be ordered before the read.
inline bool may_be_stale(Step& s, const History& history, const Access& now) {
  for (const Access& other : history.replaced) {
    if (other.bytes & now.bytes && !ordered(s, other, now.lanes)) {
      throw Fault("race: this may return a value from before the write " + other.by->text);
    }
  }
  bool unordered = false;
  for (const Access& other : history.writes) {
    if (!(other.bytes & now.bytes) || !other.relaxed_store) continue;
    unordered |= !ordered(s, other, now.lanes);
  }
  return unordered;
}

// Once a read has seen a store, no read that is ordered after it returns an earlier value.
inline bool seen_before(const Step& s, const History& history, const Access& now) {
  return std::ranges::any_of(history.reads, [&](const Access& other) {
    return other.bytes & now.bytes && (other.agent == now.agent || ordered(s, other, now.lanes));
  });
}

// A strong read at gpu scope observes what the fences before its relaxed stores released.
inline void observe(Step& s, const History& history, const Access& now) {
  Clock& observed = s.warp.observed[kGpu];
  for (const Access& other : history.writes) {
    if (!(other.bytes & now.bytes) || !other.released) continue;
    const u32 agent = other.agent - s.grid.first_agent;
    if (observed.of(agent) < other.released->of(agent)) observed.join(*other.released);
  }
}

// Unordered writes of one value are allowed: both compilers' kernels have threads that are twins.
inline void note_write(Step& s, History& history, const Access& now, bool same_value) {
  check_order(s, history.reads, now, "read ");
  if (!same_value) check_order(s, history.writes, now, "write ");
  std::erase_if(history.replaced, [&](const Access& other) { return other.bytes & now.bytes; });
  for (const Access& other : history.writes) {
    const bool both = now.relaxed_store && other.relaxed_store;
    if (both && other.bytes & now.bytes) history.replaced.push_back(other);
  }
  for (auto* earlier : {&history.reads, &history.writes}) {
    for (Access& other : *earlier) {
      if (other.bytes & now.bytes && (now.strong || ordered(s, other, now.lanes))) {
        other.bytes &= ~now.bytes;
      }
    }
    std::erase_if(*earlier, [](const Access& other) { return !other.bytes; });
  }
  history.writes.push_back(now);
}

// Lands all of a warp's committed groups but the newest `left`.
inline void await_groups(Step& s, Groups& groups, size_t left) {
  for (; groups.pending.size() > left + 1; groups.pending.pop_front(), ++groups.oldest) {
    for (History* history : groups.pending.front()) {
      for (auto* accesses : {&history->reads, &history->writes}) {
        for (Access& access : *accesses) {
          const bool own = access.agent == s.grid.first_agent + s.warp.agent;
          if (own && access.epoch == groups.oldest) access.epoch = epoch(s.warp);
        }
      }
    }
  }
}
