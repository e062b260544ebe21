// The first of three passes: gated rows to pieces.
//
// The backward pass splits z and g in one launch. The first `own_items` items are windows of `own`,
// cut to the positions that they own. The rest are the same windows of `whole`.
#include "cuda/conv/tile.cuh"
#include "cuda/conv/window.cuh"

using namespace lswm;
using namespace lswm::conv;

using TileWindow = Window<TilePlace, Framing::FRAMING, SHARED>;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_split_rows(Gated<ELEMENT> own, Gated<G_ELEMENT> whole, Windows windows, int own_items,
                    float* pieces, i64 filters) {
  const BlockTile tile(pieces, filters);
  TilePoints x;
  if (tile.item < own_items) {
    TileWindow(windows, tile.filter, tile.item, tile.first).load<true>(x, own);
  } else {
    TileWindow(windows, tile.filter, tile.item - own_items, tile.first).load(x, whole);
  }
  tile.split<TileWindow::kReal>(x);
}
