// A thread's share of the weights, held as near as it fits: in registers, then in shared memory,
// and what is left in L2. No thread reads another's share, so none of this needs a barrier.
#pragma once

#include "cuda/recurrence/settings.cuh"

namespace lswm {

constexpr int kRegisterTiles = REGISTER_TILES;
constexpr int kSharedTiles = SHARED_TILES;
constexpr int kSharedTileBytes = kSharedTiles * THREADS * sizeof(Tile);

template <int kTiles, int kTeamThreads>
class Weights {
 public:
  // The tiles take the end of the block's shared memory. `thread` counts within the team.
  LSWM_DEVICE Weights(const Workspace& workspace, i64 head, u32 thread)
      : shared_(shared_memory<Tile>() + (SHARED_BYTES - kSharedTileBytes) / sizeof(Tile) +
                threadIdx.x),
        global_(in_l2(workspace, head, thread)) {
#pragma unroll
    for (int i = 0; i < kOnChip; ++i) {
      if (is_shared(i)) store_shared(shared_ + shared_before(i) * THREADS, fetch(i));
    }
#pragma unroll
    for (int i = 0; i < kOnChip; ++i) {
      if (!is_shared(i)) registers_[i - shared_before(i)] = fetch(i);
    }
  }

  // The thread's first tile. The others follow, kTeamThreads apart.
  LSWM_DEVICE static const Tile* in_l2(const Workspace& workspace, i64 head, u32 thread) {
    return workspace.tiles + head * kTiles * kTeamThreads + thread;
  }

  // `i` must be known at compile time, once loops are unrolled.
  LSWM_DEVICE Tile tile(int i) const {
    if (i >= kOnChip) return fetch(i);
    if (is_shared(i)) return load_shared(shared_ + shared_before(i) * THREADS);
    return registers_[i - shared_before(i)];
  }

 private:
  // The shared tiles are spread evenly, so that loading them overlaps the products of the others.
  static constexpr int kOnChip = kRegisterTiles + kSharedTiles;
  LSWM_DEVICE static constexpr int shared_before(int i) { return i * kSharedTiles / kOnChip; }
  LSWM_DEVICE static constexpr bool is_shared(int i) {
    return shared_before(i + 1) > shared_before(i);
  }

  LSWM_DEVICE Tile fetch(int i) const { return load_global(global_ + i * kTeamThreads); }

  Tile registers_[kRegisterTiles];
  Tile* shared_;
  const Tile* global_;
};

}  // namespace lswm
