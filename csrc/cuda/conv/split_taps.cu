// Each filter's taps to pieces.
#include "cuda/conv/taps.cuh"
#include "cuda/conv/tile.cuh"

using namespace lswm;
using namespace lswm::conv;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_split_taps(Taps taps, float* pieces, i64 filters) {
  const BlockTile tile(pieces, filters);
  TilePoints x;
  Response<TilePlace>(taps, tile.filter, tile.first).load(x);
  tile.split<false>(x);
}
