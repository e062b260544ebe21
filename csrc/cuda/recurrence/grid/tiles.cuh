// How the blocks of a cooperative grid share out a head's weights.
//
// A block computes 16, 32 or 64 output features of all six matrices. Within a phase, each of its
// eight warps takes one matrix and a part of the summed index: a half in the cell phase, and a
// quarter in the output phase. So no two warps need the same operand values for one matrix, and
// each loads its own straight from L2 into registers.
//
// A lane loads 16 adjacent bytes of an operand, so a warp loads a chunk of 64 bytes from each of
// eight rows. A chunk is as deep as two tiles. The order of a sum is free, so the weights are
// packed in the order in which the operands arrive.
//
// With TF32, no block knows a whole operand's size in time. So each scales its own features of each
// row, and sends that scale along. A tile then must not mix two blocks' features.
#pragma once

#include "cuda/recurrence/settings.cuh"
#include "cuda/recurrence/splitter.cuh"

namespace lswm {

constexpr int kWarps = 8, kBlockThreads = 32 * kWarps;
constexpr int kBlockFeatures = BLOCK_FEATURES;
constexpr int kTilesDown = kBlockFeatures / 16;
constexpr int kTeamBlocks = kWidth / kBlockFeatures;
constexpr int kTeamThreads = kTeamBlocks * kBlockThreads;

using Operand = Select<kTf32, f16, Element>;
constexpr int kChunkFeatures = 64 / sizeof(Operand);
constexpr int kChunks = kWidth / kChunkFeatures;
static_assert(kChunks % 4 == 0 && kWidth % kBlockFeatures == 0);

// Which of a chunk's features is the i-th that lane (g, c) loads, and where a feature lies.
LSWM_DEVICE constexpr u32 feature_loaded(u32 c, u32 i) {
  return kTf32 ? i / 4 * 16 + c * 4 + i % 4 : c * (kChunkFeatures / 4) + i;
}
LSWM_DEVICE constexpr u32 place_in_chunk(u32 feature) {
  return kTf32 ? feature % 16 / 4 * 8 + feature / 16 * 4 + feature % 4 : feature;
}

// With TF32, the scales of one warp's weights: one for each phase and each 16 output features.
LSWM_DEVICE float* weight_scales(const Workspace& workspace, i64 head, u32 block) {
  return workspace.scales +
         ((head * kTeamBlocks + block) * kWarps + threadIdx.x / 32) * 2 * kTilesDown;
}

// A warp's share of a phase.
template <Phase kPhase>
struct Share {
  static constexpr int kParts = kWarps / kMatricesIn<kPhase>;  // warps for each matrix
  static constexpr int kOwnChunks = kChunks / kParts;
  static constexpr int kOwnTiles = kOwnChunks * 2 * kTilesDown;
  static constexpr int kFirstTile = kPhase == kCellPhase ? 0 : 2 * kOwnTiles;

  int matrix = threadIdx.x / 32 / kParts;  // within the phase
  int first_chunk = threadIdx.x / 32 % kParts * kOwnChunks;

  // For one half of the warp's n-th chunk, and output features 16 down to 16 down + 15.
  LSWM_DEVICE static constexpr int tile_index(int n, int half, int down) {
    return kFirstTile + (2 * n + half) * kTilesDown + down;
  }
};

constexpr int kTiles = Share<kCellPhase>::kOwnTiles + Share<kOutputPhase>::kOwnTiles;

}  // namespace lswm
