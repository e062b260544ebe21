// The first of three passes: gated rows to pieces.
#include "cuda/conv/tile.cuh"
#include "cuda/conv/window.cuh"

using namespace lswm;
using namespace lswm::conv;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_split_rows(Gated<ELEMENT> source, Windows windows, int own_only, float* pieces,
                    i64 filters) {
  using TileWindow = Window<ELEMENT, TilePlace, Framing::FRAMING, SHARED>;
  const Tile tile(pieces, filters);
  const TileWindow window(windows, tile.filter, tile.item, tile.first);
  Points x;
  TileWindow::kSlides&& own_only ? window.load<true>(x, source) : window.load<false>(x, source);
  tile.split<TileWindow::kReal>(x);
}
