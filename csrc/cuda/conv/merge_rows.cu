// The last of three passes: pieces to gated rows.
//
// The first `output_items` items go to `output`. The rest are the same windows again, and go to
// both `du` and `dpre_gate`, either of which may be absent.
#include "cuda/conv/output.cuh"
#include "cuda/conv/tile.cuh"

using namespace lswm;
using namespace lswm::conv;

using TileWindow = Window<TilePlace, Framing::FRAMING, SHARED>;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_merge_rows(Output output, Gated<ELEMENT> du, Gated<ELEMENT> dpre_gate, Windows windows,
                    int output_items, float* pieces, i64 filters) {
  const BlockTile tile(pieces, filters);
  TilePoints x;
  tile.merge(x);
  if (tile.item < output_items) {
    output.take(TileWindow(windows, tile.filter, tile.item, tile.first), x);
  } else {
    const TileWindow window(windows, tile.filter, tile.item - output_items, tile.first);
    if (du.rows.data) window.store(x, du);
    if (dpre_gate.rows.data) window.store(x, dpre_gate);
  }
}
