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
#pragma once

#include "cuda/recurrence/settings.cuh"

namespace lswm {

constexpr int kWarps = 8, kBlockThreads = 32 * kWarps;
constexpr int kBlockFeatures = BLOCK_FEATURES;
constexpr int kTilesDown = kBlockFeatures / 16;
constexpr int kTeamBlocks = kWidth / kBlockFeatures;
constexpr int kTeamThreads = kTeamBlocks * kBlockThreads;

constexpr int kChunkFeatures = 64 / sizeof(Element);
constexpr int kChunks = kWidth / kChunkFeatures;
static_assert(kChunks % 4 == 0 && kWidth % kBlockFeatures == 0);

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
