// Loads, stores, atomics and asynchronous copies. Every access goes through `Place`.
#pragma once

#include "opcode.h"
#include "ordering.h"

enum Space { kGlobal, kShared, kParameter };

inline Space space(Opcode& op) {
  const int named = op.take_one({"global", "param", "shared", "shared::cta"});
  op.require(named >= 0);
  return named == 0 ? kGlobal : named == 1 ? kParameter : kShared;
}

// Up to 16 bytes that some lanes are about to touch, checked for bounds and alignment.
struct Place {
  Step& s;
  u8* data;
  u32 size;
  History* history = nullptr;
  Access access;

  Place(Step& s, Space space, u64 address, u32 size, Lanes lanes, Block* block = nullptr)
      : s(s), size(size) {
    const Grid& grid = s.grid;
    if (address % size) throw Fault("misaligned " + std::to_string(size) + "-byte access");
    if (space == kParameter) {
      if (address > u64(grid.parameter_bytes - size)) throw Fault("access beyond the parameters");
      data = grid.parameters + address;
    } else if (space == kShared) {
      const int offset = address - kSharedBase;
      if (offset < 0 || offset + size > grid.shared_bytes) {
        throw Fault("access to byte " + std::to_string(offset) + " of " +
                    std::to_string(grid.shared_bytes) + " in shared memory");
      }
      block = block ? block : s.warp.block;
      data = &block->shared[offset], history = &block->history[offset / 16];
    } else {
      const auto holds = [&](const u64* span) {
        return address >= span[0] && address < span[1] && size <= span[1] - address;
      };
      if (std::none_of(grid.spans, grid.spans + grid.tensors, holds)) {
        throw Fault("access to none of the launch's tensors");
      }
      data = reinterpret_cast<u8*>(address);
      history = &s.grid.history[address / 4096][address % 4096 / 16];
    }
    const u16 bytes = ((1 << size) - 1) << address % 16;
    access = {grid.first_agent + s.warp.agent, epoch(s.warp), lanes, bytes, 0, &s.instruction};
  }

  // With too narrow a scope, an access is as good as a weak one between blocks.
  Place& strong(int scalar_size, Scope scope) {
    return access.strong = scope == kGpu ? scalar_size : 0, *this;
  }
  Place& relaxed() { return access.relaxed_store = true, access.released = s.warp.fenced, *this; }
  Place& in_flight(Groups& groups) {
    access.epoch = groups.oldest + groups.pending.size() - 1;
    return groups.pending.back().push_back(history), *this;
  }
  // With `lagging`, it returns the oldest value that the memory model allows.
  void read(void* to, bool lagging = false) {
    if (access.strong) {
      if (may_be_stale(s, *history, access) && lagging && !seen_before(s, *history, access)) {
        return read_stale(static_cast<u8*>(to));
      }
      observe(s, *history, access);
    }
    if (history) note_read(s, *history, access);
    std::memcpy(to, data, size);
  }
  void write(const void* from) {
    note_write(s, *history, access, !std::memcmp(data, from, size));
    std::memcpy(history->before + __builtin_ctz(access.bytes), data, size);
    std::memcpy(data, from, size);
  }

 private:
  void read_stale(u8* to) {
    check_order(s, history->writes, access, "write ");
    std::memcpy(to, data, size);
    const int first = __builtin_ctz(access.bytes);
    for (const Access& other : history->writes) {
      if (!other.relaxed_store || ordered(s, other, access.lanes)) continue;
      EACH_LANE(i, other.bytes & access.bytes) to[i - first] = history->before[i];
    }
  }
};

// Shared memory serves 128 bytes a pass, and of each of its 32 banks one word.
inline void count_conflicts(Step& s, size_t operand, u32 size, Lanes lanes) {
  if (!s.grid.report_conflicts) return;
  const u32 per_pass = std::min(32u, 128 / size);
  for (u32 first = 0; first < 32; first += per_pass) {
    std::map<u32, std::map<u32, bool>> words;  // by bank
    size_t passes = 1;
    EACH_LANE(l, lanes & kWholeWarp >> (32 - per_pass) << first) {
      const u32 word = s.address(operand, l) / 4;
      words[word % 32][word] = true;
      passes = std::max(passes, words[word % 32].size());
    }
    if (passes > 1) s.grid.report_conflicts(s.instruction.text.c_str(), passes - 1);
  }
}

// What a strong access to global memory adds to the causality order.
struct Semantics {
  bool strong, acquires, releases;
  Scope scope;

  Semantics(Opcode& op, bool atomic) {
    const int order = op.take_one({"relaxed", "acquire", "release", "acq_rel"});
    strong = atomic || order >= 0, acquires = order > 0 && order & 1, releases = order >= 2;
    scope = strong ? op.scope(kGpu) : kBlock;
  }
  void read(Step& s, u64 address) const {
    const auto found = s.grid.released.find(address);
    if (scope == kGpu && found != s.grid.released.end()) s.warp.observed[kGpu].join(found->second);
    if (acquires) acquire(s, scope);
    s.outcome = Step::kPolled;
  }
  void written(Step& s, u64 address) const {
    const Clock* clock = releases ? &release(s) : s.warp.fenced;
    if (scope == kGpu && clock) s.grid.released[address].join(*clock);
    s.grid.fruitless_rounds = 0;
  }
};

// `count` registers from operand `first`, as they lie in memory.
inline std::array<u8, 16> gathered(Step& s, size_t first, int count, int size, int lane) {
  std::array<u8, 16> bytes;
  for (int i = 0; i < count; ++i) std::memcpy(&bytes[i * size], &s[first + i][lane], size);
  return bytes;
}

// About one in so many strong loads has a lane that gets a stale value, if it may.
constexpr u32 kLoadsPerLag = 32;

inline Behaviour load_or_store(Opcode& op) {
  const Space where = space(op);
  const Semantics order(op, false);
  const Type t = op.type();
  const int count = 1 << (1 + op.take_one({"v2", "v4"})), size = t.bits / 8;
  op.take_one({"ca", "cg", "nc"});  // caches cannot change the result of a program without races
  op.require(count * size <= 16 && (where == kGlobal || !order.strong));
  const bool load = op.name == "ld";
  return [=](Step& s) {
    const size_t address = load ? count : 0;
    if (where == kShared) count_conflicts(s, address, count * size, s.lanes);
    const u32 lagging_lane = load && order.strong ? s.grid.random() % (32 * kLoadsPerLag) : 32;
    EACH_LANE(l, s.lanes) {
      const u64 at = s.address(address, l);
      Place place(s, where, at, count * size, 1u << l);
      if (order.strong) place.strong(size, order.scope);
      if (load) {
        u8 bytes[24] = {};
        place.read(bytes, l == lagging_lane);
        for (int i = 0; i < count; ++i) {
          std::memcpy(&s[i][l], bytes + i * size, 8);
          s[i][l] = t.extended(s[i][l]);
        }
        if (order.strong) order.read(s, at);
      } else {
        if (place.access.strong && !order.releases) place.relaxed();
        place.write(gathered(s, 2, count, size, l).data());
        if (order.strong) s.grid.released.erase(at), s.grid.fruitless_rounds = 0;
        if (order.releases) order.written(s, at);
      }
    }
  };
}

// `atom` returns the old value. `red` does not, and acquires nothing.
inline Behaviour atomic(Opcode& op) {
  const Semantics order(op, true);
  const Type t = op.type();
  const int operation = op.take_one({"add", "max"}), returns = op.name == "atom";
  op.require(space(op) == kGlobal && operation >= 0 && !t.floating());
  return [=](Step& s) {
    EACH_LANE(l, s.lanes) {
      const u64 at = s.address(returns, l), given = s[returns + 2][l];
      Place place(s, kGlobal, at, t.bits / 8, 1u << l);
      u64 old = 0;
      place.strong(t.bits / 8, order.scope).read(&old);
      const u64 result = operation == 0                    ? old + given
                         : t.ranked(old) > t.ranked(given) ? old
                                                           : given;
      place.write(&result);
      if (returns) s[0][l] = old, order.read(s, at);
      order.written(s, at);
    }
  };
}

// `commit_group` and `wait_group`, of `cp.async` or of `wgmma`.
inline Behaviour grouping(Opcode& op, Groups Warp::* groups) {
  const int which = op.take_one({"commit_group", "wait_group"});
  if (which < 0) return {};
  op.collective();  // in truth each thread has groups of its own
  if (which == 0) return [=](Step& s) { (s.warp.*groups).pending.emplace_back(); };
  return [=](Step& s) { await_groups(s, s.warp.*groups, s.uniform(0)); };
}

// The bytes arrive at once. Whoever touches them before the group is awaited has a race.
inline Behaviour copy(Opcode& op) {
  op.require(op.take("async"));
  if (Behaviour group = grouping(op, &Warp::copies)) return group;
  const int cache = op.take_one({"ca", "cg"});
  op.require(cache >= 0 && op.take("shared") && op.take("global"));
  return [](Step& s) {
    const u32 size = s.uniform(4);
    count_conflicts(s, 0, size, s.lanes);
    EACH_LANE(l, s.lanes) {
      const u32 wanted = s.size() > 5 ? s[5][l] : size;
      if (wanted && wanted != size) throw Fault("a copy in part is not implemented");
      u8 bytes[16] = {};
      if (wanted)
        Place(s, kGlobal, s.address(2, l), size, 1u << l).in_flight(s.warp.copies).read(bytes);
      Place(s, kShared, s.address(0, l), size, 1u << l).in_flight(s.warp.copies).write(bytes);
    }
  };
}
