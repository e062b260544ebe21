// The matrix products of the recurrence, each over a range of its result's panels.
#pragma once

#include <type_traits>

#include "panels.h"
#include "prefetch.h"

namespace lswm {

template <int Rows, class Body>
LSWM_INLINE inline void call_with_rows(Range tile, Body& body) {
  if (tile.size() == Rows) return body(tile.begin, std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) call_with_rows<Rows - 1>(tile, body);
}

// Cuts `rows` into nearly equal tiles of at most MaxRows. Calls body(first row, row count) on each,
// with the count as a compile-time constant, so that a tile's sums can stay in registers.
template <int MaxRows, class Body>
LSWM_INLINE inline void for_each_tile(int64_t rows, Body body) {
  for (int64_t first = 0, left = ceil_div(rows, MaxRows); left > 0; --left) {
    const int64_t size = ceil_div(rows - first, left);
    call_with_rows<MaxRows>(Range{first, first + size}, body);
    first += size;
  }
}

// Three quarters of the registers hold sums; the rest hold operands.
constexpr int kTileSums = kVectorRegisters * 3 / 4;
constexpr int tile_rows(int panels) { return kTileSums / (2 * panels); }

// A squarer tile loads less for each multiply-add. With 32 registers, 6 rows by 2 panels reach the
// peak rate, where 12 by 1 reach 85% of it.
constexpr int kTilePanels = kVectorRegisters / 16;

// Few rows take more panels, to have enough independent sums to hide the latency of each.
constexpr int kMostPanels = 4;
constexpr int panels_at_once(int64_t rows) {
  return rows == 1 ? kMostPanels : rows <= 3 ? 2 : kTilePanels;
}

// Rows × (Count panels) of a result, in registers.
template <class T, int Rows, int Count>
struct Tile {
  Vector<T> sums[Rows][2 * Count] = {};

  // sums[r] += left[r · LeftStride] · (row k of right)
  template <int LeftStride>
  LSWM_INLINE void add_outer_product(const T* left, Panels<T> right, int64_t k) {
    LSWM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vector<T> scale = broadcast(left[r * LeftStride]);
      LSWM_UNROLL
      for (int v = 0; v < 2 * Count; ++v) sums[r][v] += scale * right(k, v * kLanes<T>);
    }
  }

  template <bool Accumulate>
  LSWM_INLINE void store(Panels<T> to) const {
    LSWM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      LSWM_UNROLL
      for (int v = 0; v < 2 * Count; ++v) {
        Vector<T>& target = to(r, v * kLanes<T>);
        target = Accumulate ? target + sums[r][v] : sums[r][v];
      }
    }
  }
};

template <class T>
Panels<T> from_panel(Panels<T> matrix, int64_t panel) {
  return {matrix.data + panel * matrix.panel_stride, matrix.panel_stride};
}

template <int Rows, int Count, class T>
[[gnu::noinline]] void multiply_tile(Panels<T> a, Panels<T> b, int64_t depth, Panels<T> result,
                                     RowsAhead<T> ahead) {
  Tile<T, Rows, Count> tile;
  for (int64_t k = 0; k < depth; k += kPanel<T>) {
    ahead.request_panel(k);
    const T* left = a.address(0, k);
#pragma GCC unroll 4
    for (int i = 0; i < kPanel<T>; ++i) {
      tile.template add_outer_product<kPanel<T>>(left + i, b, k + i);
    }
  }
  tile.template store<false>(result);
}

template <class T>
int64_t tile_count(int64_t rows, int64_t width) {
  const int count = panels_at_once(rows);
  return ceil_div(rows, tile_rows(count)) * ceil_div(panel_count<T>(width), count);
}

// Calls body(first panel, panel count as a constant) on the widest tiles that fit, up to `most`.
template <int Count, class Body>
LSWM_INLINE inline void for_each_tile_column(Range panels, int most, Body body) {
  for (; Count <= most && panels.size() >= Count; panels.begin += Count) {
    body(panels.begin, std::integral_constant<int, Count>{});
  }
  if constexpr (Count > 1) for_each_tile_column<Count / 2>(panels, most, body);
}

// result = a · b, for `rows` rows of a and a square b.
template <class T>
void multiply(Panels<T> a, int64_t rows, Panels<T> b, int64_t width, Range panels, Panels<T> result,
              Prefetcher<T>& prefetcher) {
  for_each_tile_column<kMostPanels>(panels, panels_at_once(rows), [&](int64_t p, auto columns) {
    constexpr int kCount = decltype(columns)::value;
    constexpr int kRows = kCount == kMostPanels ? 1 : tile_rows(kCount);
    for_each_tile<kRows>(rows, [&](int64_t row, auto count) {
      multiply_tile<decltype(count)::value, kCount>(a.from_row(row), from_panel(b, p), width,
                                                    from_panel(result, p).from_row(row),
                                                    prefetcher.next_share());
    });
  });
}

template <int Rows, int Count, class T>
[[gnu::noinline]] void accumulate_tile(const T* left, Panels<T> b, int64_t depth, Panels<T> sum) {
  Tile<T, Rows, Count> tile;
#pragma GCC unroll 4
  for (int64_t n = 0; n < depth; ++n)
    tile.template add_outer_product<1>(left + n * kPanel<T>, b, n);
  tile.template store<true>(sum);
}

// sum += aᵀ · b, over the first `depth` rows of both.
template <class T>
void accumulate_transposed(Panels<T> a, Panels<T> b, int64_t depth, int64_t width, Range panels,
                           Panels<T> sum) {
  for_each_tile_column<kTilePanels>(panels, kTilePanels, [&](int64_t p, auto columns) {
    constexpr int kCount = decltype(columns)::value;
    for (int64_t j = 0; j < width; j += kPanel<T>) {
      for_each_tile<tile_rows(kCount)>(
          std::min<int64_t>(kPanel<T>, width - j), [&](int64_t i, auto count) {
            accumulate_tile<decltype(count)::value, kCount>(
                a.address(0, j + i), from_panel(b, p), depth, from_panel(sum, p).from_row(j + i));
          });
    }
  });
}

// Row 0 of sum += the first `depth` rows of a.
template <class T>
void accumulate_rows(Panels<T> a, int64_t depth, Range panels, Panels<T> sum) {
  const T one = 1;
  for_each_tile_column<kMostPanels>(panels, kMostPanels, [&](int64_t p, auto columns) {
    Tile<T, 1, decltype(columns)::value> tile;
    for (int64_t n = 0; n < depth; ++n)
      tile.template add_outer_product<0>(&one, from_panel(a, p), n);
    tile.template store<true>(from_panel(sum, p));
  });
}

}  // namespace lswm
