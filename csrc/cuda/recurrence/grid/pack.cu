// Rewrites the weights as tiles. Each thread packs what the same thread of a sweep will hold, and
// each block does so for 16 output features of one phase.
#include "cuda/recurrence/grid/tiles.cuh"
#include "cuda/recurrence/matrices.cuh"

using namespace lswm;

template <Phase kPhase>
LSWM_DEVICE void pack(const Matrices& matrices, const Workspace& workspace, u32 index) {
  constexpr int kPerLoad = 16 / sizeof(Operand);
  using Loaded = Packed<Operand, kPerLoad>;
  const Share<kPhase> share;
  const int lane = threadIdx.x % 32, down = index % kTilesDown;
  const int block = index / kTilesDown % kTeamBlocks;
  const i64 head = index / kTilesDown / kTeamBlocks;
  const Matrix matrix = matrix_at(kFirstPosition<kPhase> + share.matrix);
  Tile* tiles = workspace.tiles + head * kTiles * kTeamThreads + block * THREADS + threadIdx.x;

  // The i-th weight that meets this lane's 16 bytes of the n-th chunk.
  const auto weight = [&](int within_tile, int n, int i) {
    const int output = block * kBlockFeatures + 16 * down + within_tile;
    const int input = (share.first_chunk + n) * kChunkFeatures + feature_loaded(lane % 4, i);
    return matrices.at(head, matrix, output, input);
  };

  float largest = 0.0f;
  if constexpr (kTf32) {
#pragma unroll 2
    for (int n = 0; n < share.kOwnChunks; ++n) {
#pragma unroll
      for (int i = 0; i < 2 * kPerLoad; ++i) {
        largest = fmaxf(largest, fabsf(weight(lane / 4 + i / kPerLoad * 8, n, i % kPerLoad)));
      }
    }
    largest = largest_in_warp(largest);
    float* scale = weight_scales(workspace, head, block) + kPhase * kTilesDown + down;
    store_global_if(lane == 0, scale, Splitter(largest).scale());
  }

#pragma unroll 2
  for (int n = 0; n < share.kOwnChunks; ++n) {
    const auto row = [&](int within_tile) {
      float values[kPerLoad];
#pragma unroll
      for (int i = 0; i < kPerLoad; ++i) {
        const float value = weight(within_tile, n, i);
        values[i] = kTf32 ? Splitter(largest).scaled(value) : value;
      }
      return Loaded::from(values);
    };
    const Loaded upper = row(lane / 4), lower = row(lane / 4 + 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 *a = upper.words + 2 * half, *b = lower.words + 2 * half;
      const Tile tile{{a[0], b[0], a[1], b[1]}};
      store_global(tiles + share.tile_index(n, half, down) * kTeamThreads, tile);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    lswm_pack(Matrices matrices, Workspace workspace) {
  static_assert(THREADS == kBlockThreads);
  if (blockIdx.x % 2) {
    pack<kOutputPhase>(matrices, workspace, blockIdx.x / 2);
  } else {
    pack<kCellPhase>(matrices, workspace, blockIdx.x / 2);
  }
}
