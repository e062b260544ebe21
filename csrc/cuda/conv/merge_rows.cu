// The last of three passes: pieces to gated rows. The second destination may be absent.
#include "cuda/conv/tile.cuh"
#include "cuda/conv/window.cuh"

using namespace lswm;
using namespace lswm::conv;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_merge_rows(Gated<ELEMENT> to, Gated<ELEMENT> also_to, Windows windows, float* pieces,
                    i64 filters) {
  const Tile tile(pieces, filters);
  const Window<ELEMENT, TilePlace, Framing::FRAMING, SHARED> window(windows, tile.filter, tile.item,
                                                                    tile.first);
  Points x;
  tile.merge(x);
  window.store(x, to);
  if (also_to.rows.data) window.store(x, also_to);
}
