// Barriers of warps, blocks and clusters; mbarriers and the stores that count on them; fences.
#pragma once

#include "arithmetic.h"
#include "memory.h"

inline void end_phase_if_complete(Barrier& barrier) {
  if (barrier.arrivals < barrier.expected || barrier.bytes_due) return;
  barrier.arrivals = 0, ++barrier.phase;
  barrier.completed = barrier.gathering;
}

// Stricter than a GPU in one way: a warp that has ended does not count as having arrived.
inline void arrive(Step& s, Barrier& barrier, i64 threads) {
  meet(s);
  s.warp.arrived[&barrier] = barrier.phase;
  barrier.gathering.join(s.warp.clock);
  barrier.expected = threads, barrier.arrivals += 32;
  end_phase_if_complete(barrier);
}

inline void wait(Step& s, Barrier& barrier) {
  if (s.warp.arrived.at(&barrier) == barrier.phase) return void(s.outcome = Step::kBlocked);
  s.warp.arrived.erase(&barrier);
  s.warp.clock.join(barrier.completed);
}

inline Behaviour barrier(Opcode& op) {
  const bool syncs = op.take("sync");
  op.collective();
  if (op.take("cluster")) {
    if (op.take("wait")) return [](Step& s) { wait(s, s.warp.block->cluster->cluster_barrier); };
    op.require(op.take("arrive"));
    return [](Step& s) {
      arrive(s, s.warp.block->cluster->cluster_barrier, s.grid.threads * s.grid.cluster);
    };
  }
  op.require(syncs);
  if (op.take("warp")) return meet;
  return [](Step& s) {
    Barrier& barrier = s.warp.block->barriers[s.uniform(0) % 16];
    if (!s.warp.arrived.count(&barrier))
      arrive(s, barrier, s.size() > 1 ? s.uniform(1) : s.grid.threads);
    wait(s, barrier);
  };
}

// To use an mbarrier is to read it, and so must be ordered after its `init`.
inline Barrier& mbarrier_at(Step& s, Block* block, u32 address, int lane) {
  u64 opaque;
  Place(s, kShared, address, 8, 1u << lane, block).read(&opaque);
  if (!block->mbarriers.count(address)) throw Fault("race: the mbarrier is not initialised");
  return block->mbarriers[address];
}

inline void signal(Step& s, Barrier& barrier, int arrivals, i64 bytes) {
  barrier.gathering.raise(barrier.agent, barrier.phase + 1);
  barrier.arrivals += arrivals, barrier.bytes_due += bytes;
  if (barrier.arrivals > barrier.expected) throw Fault("too many arrivals at an mbarrier");
  end_phase_if_complete(barrier);
  s.grid.fruitless_rounds = 0;
}

inline Behaviour mbarrier(Opcode& op) {
  op.require(space(op) == kShared && op.take("b64"));
  if (op.take("init")) {
    return [](Step& s) {
      EACH_LANE(l, s.lanes) {
        Place(s, kShared, s.address(0, l), 8, 1u << l).write(&s[2][l]);
        s.warp.block->mbarriers[s.address(0, l)] = {.expected = u32(s[2][l]),
                                                    .agent = s.grid.agents++};
      }
    };
  }
  if (op.take("arrive") && op.take("expect_tx")) {
    return [](Step& s) {
      EACH_LANE(l, s.lanes) {
        Barrier& barrier = mbarrier_at(s, s.warp.block, s.address(1, l), l);
        barrier.gathering.join(release(s));
        signal(s, barrier, 1, u32(s[3][l]));
      }
    };
  }
  op.require(op.take("try_wait") && op.take("parity"));
  const bool acquires = op.take_one({"acquire", "relaxed"}) < 1;
  const Scope scope = op.scope(kBlock);
  return [=](Step& s) {
    const int lane = __builtin_ctz(s.lanes);
    const Barrier& barrier = mbarrier_at(s, s.warp.block, s.address(1, lane), lane);
    const bool ended = barrier.phase % 2 != s.uniform(3) % 2;
    EACH_LANE(l, s.lanes) s[0][l] = ended;
    if (ended && scope >= barrier.scope) s.warp.observed[barrier.scope].join(barrier.completed);
    if (ended && acquires) acquire(s, scope);
    s.outcome = Step::kPolled;
  };
}

// `mapa` puts a block's rank above this bit of an address.
constexpr int kRankShift = 24;

inline Behaviour map_to_block(Opcode& op) {
  op.require(op.take("shared::cluster") && op.take("u32"));
  return BITS(a % (1 << kRankShift) | u32(b + 1) << kRankShift);
}

// The write is the mbarrier's own, so that only a wait for this phase is ordered after it.
inline Behaviour store_to_block(Opcode& op) {
  op.take("weak");
  op.require(op.take("shared::cluster") && op.take("mbarrier::complete_tx::bytes"));
  const int count = 1 << (1 + op.take_one({"v2", "v4"})), size = op.type().bits / 8;
  return [=](Step& s) {
    const Clock& released = release(s);
    EACH_LANE(l, s.lanes) {
      const u32 to = s.address(0, l), counter = s.address(2 + count, l),
                rank = (to >> kRankShift) - 1;
      if (rank >= s.grid.cluster || (to ^ counter) >> kRankShift)
        throw Fault("no such block in the cluster");
      Block* block = s.warp.block->cluster + rank;
      if (!block->running) throw Fault("race: a store to a block that has ended");
      Barrier& barrier = mbarrier_at(s, block, counter % (1 << kRankShift), l);
      Place place(s, kShared, to % (1 << kRankShift), count * size, 1u << l, block);
      place.access.agent = s.grid.first_agent + barrier.agent, place.access.epoch = barrier.phase;
      place.write(gathered(s, 2, count, size, l).data());
      barrier.scope = kCluster;
      barrier.gathering.join(released);
      signal(s, barrier, 0, -count * size);
    }
  };
}

// A block's shared memory goes when it ends, so all stores to it must be known to have landed.
inline void retire(Warp& warp) {
  Block& block = *warp.block;
  block.retired.join(warp.clock);
  if (--block.running) return;
  for (const auto& [address, barrier] : block.mbarriers) {
    if (block.retired.of(barrier.agent) < barrier.gathering.of(barrier.agent)) {
      throw Fault("race: a block ends with stores to it in flight");
    }
  }
}

inline Behaviour fence(Opcode& op) {
  if (op.take("proxy") && op.take("async")) return op.take("shared::cta"), [](Step&) {};
  const int order = op.take_one({"acquire", "release", "acq_rel"});
  const Scope scope = op.scope(kBlock);
  op.take_one({"mbarrier_init", "sync_restrict::shared::cluster"});
  op.require(order >= 0);
  return [=](Step& s) {
    if (order != 1) acquire(s, scope);
    if (order != 0 && scope == kGpu) s.warp.fenced = &s.grid.fences.emplace_back(release(s));
  };
}
