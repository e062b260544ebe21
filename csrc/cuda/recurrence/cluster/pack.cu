// Rewrites the weights as tiles, so that each block of a sweep fetches them with a few wide loads.
// A block packs one octet of one head, and each of its warps one band.
#include "cuda/recurrence/cluster/tiles.cuh"
#include "cuda/recurrence/matrices.cuh"

using namespace lswm;

extern "C" __global__ void __launch_bounds__(THREADS)
    lswm_pack(Matrices matrices, Workspace workspace) {
  static_assert(THREADS == 32 * kBands);
  const int lane = threadIdx.x % 32, band = threadIdx.x / 32;
  const int octet = blockIdx.x % kOctets, warp = blockIdx.x % (kWidth / 8) / kOctets;
  const i64 head = blockIdx.x / (kWidth / 8);
  const int output =
      kCoupled ? coupled_feature_of(warp, lane / 4) : feature_of(warp, octet, lane / 4);

  // The four lanes of an output feature take turns, two inputs at a time. This is a lane's i-th.
  const auto weight = [&](int source, int i) {
    const Matrix matrix = matrix_at(band * kMatricesPerBand + (kCoupled ? warp % 2 : source));
    return matrices.at(head, matrix, output + kCoupled * source, i / 2 * 8 + lane % 4 * 2 + i % 2);
  };

  float largest[kMatricesPerBand] = {};
  if constexpr (kScaled) {
#pragma unroll
    for (int source = 0; source < kMatricesPerBand; ++source) {
      float& own = largest[source];
#pragma unroll 32
      for (int i = 0; i < kWidth / 4; ++i) own = fmaxf(own, fabsf(weight(source, i)));
      own = fmaxf(own, __shfl_xor_sync(0xffffffffu, own, 1));
      own = fmaxf(own, __shfl_xor_sync(0xffffffffu, own, 2));
      float* scale =
          row_scale(workspace, head, matrix_at(band * kMatricesPerBand + source), output);
      store_global_if(lane % 4 == 0, scale, Splitter(own).scale());
    }
  }

  Tile* tiles = workspace.tiles + head * kTiles * kTeamThreads + 32 * warp + lane;
#pragma unroll 4
  for (int k = 0; k < kWidth / 16; ++k) {
    float values[kMatricesPerBand][4];
#pragma unroll
    for (int i = 0; i < 4 * kMatricesPerBand; ++i) {
      const float value = weight(i / 4, 4 * k + i % 4);
      values[i / 4][i % 4] = kTf32 ? Splitter(largest[i / 4]).scaled(value) : value;
    }
    Packed<Half, 4> upper, lower;
    if constexpr (kFp32) {
      Splitter(largest[0]).split(values[0], upper, lower);
    } else {
      upper = upper.from(values[0]);
      lower = lower.from(values[kMatricesPerBand - 1]);
    }
    const Tile tile{{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}};
    store_global(tiles + tile_index(k, band, octet) * kTeamThreads, tile);
  }
}
