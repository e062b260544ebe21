// Pieces to the gradients of each filter's taps.
#include "cuda/conv/taps.cuh"
#include "cuda/conv/tile.cuh"

using namespace lswm;
using namespace lswm::conv;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_merge_taps(Taps gradients, float* pieces, i64 filters) {
  const BlockTile tile(pieces, filters);
  TilePoints x;
  tile.merge(x);
  Response<TilePlace>(gradients, tile.filter, tile.first).store(x);
}
