// What the outer passes over rows too long for the chip have in common. The launch plan sets the
// macros.
//
// A row's M points are a matrix of 2^LEVELS pieces by 2^LOG_PIECE columns. The first LEVELS levels
// of the FFT mix only points of one column, so a block takes a tile of neighbouring columns.
// They leave piece r as a polynomial modulo X^m − ρ(r). Multiplying its n-th coefficient by τ^n,
// where τ^m = ρ / i, makes that X^m − i: the piece is then an ordinary row of 2m real values, and
// the on-chip kernels convolve it as they would any other.
#pragma once

#include "cuda/conv/fft.cuh"

namespace lswm::conv {

using TileFft = Fft<TILE_LOG_SIZE, TILE_LOG_POINTS, LEVELS, 1, BY_PLANES>;
using TilePoints = TileFft::Points;
static_assert(THREADS == TileFft::kThreads && SHARED_BYTES >= TileFft::kSharedBytes);

constexpr int kPieces = 1 << LEVELS, kPieceSize = 1 << LOG_PIECE;
constexpr int kColumns = TileFft::kSize / kPieces, kTiles = kPieceSize / kColumns;

// From an index in the tile to one in the row. Indices with no bit in common map apart.
LSWM_DEVICE constexpr u32 in_row(u32 index) {
  return index / kColumns * kPieceSize + index % kColumns;
}

struct TilePlace {
  static constexpr int kPoints = TileFft::kPoints, kWidth = 1, kHalf = kPieces * kPieceSize;

  LSWM_DEVICE static constexpr int offset(int j) { return in_row(TileFft::TimeLayout::offset(j)); }
};

// One tile of a row. `pieces` is [row, piece, 2m], with the real parts before the imaginary ones.
class Tile {
  using Held = TileFft::SpectrumLayout;

 public:
  LSWM_DEVICE Tile(float* pieces, u32 row, u32 tile, u32 thread = threadIdx.x)
      : first(in_row(TileFft::TimeLayout::first(thread)) + tile * kColumns),
        fft_(shared_memory<u8>(), thread),
        piece_(Held::first(thread) / kColumns),
        column_(Held::first(thread) % kColumns + tile * kColumns),
        held_(pieces + (i64{row} * kPieces + piece_) * 2 * kPieceSize + column_) {}

  // Transforms the tile, and writes it to the pieces.
  template <bool kReal>
  LSWM_DEVICE void split(TilePoints& x) const {
    fft_.forward<kReal>(x);
    each_twist(1, [&](int j, Complex twist) {
      const Complex twisted = x[j] * twist;
      store_global(real_part(j), twisted.re);
      store_global(real_part(j) + kPieceSize, twisted.im);
    });
  }

  // Undoes `split`.
  LSWM_DEVICE void merge(TilePoints& x) const {
#pragma unroll
    for (int j = 0; j < TileFft::kPoints; ++j) {
      x[j] = {load_global(real_part(j)), load_global(real_part(j) + kPieceSize)};
    }
    each_twist(1.0f / kPieces, [&](int j, Complex twist) { x[j] = times_conjugate(x[j], twist); });
    fft_.inverse(x);
  }

  const int first;

 private:
  // The high bits of a point's number j choose its piece, and any others its column.
  static constexpr int kPieceBits = LEVELS < TILE_LOG_POINTS ? LEVELS : TILE_LOG_POINTS;
  static constexpr int kOwnColumns = TileFft::kPoints >> kPieceBits;

  LSWM_DEVICE float* real_part(int j) const {
    return held_ + Held::offset(j) / kColumns * 2 * kPieceSize + Held::offset(j) % kColumns;
  }

  // The angle is a whole number of steps below 2^24, so the argument is exact.
  LSWM_DEVICE static Complex turned(int steps) {
    Complex power;
    sincospif(steps * (0.5f / TilePlace::kHalf), &power.im, &power.re);
    return power;
  }

  // Calls visit(j, scale·τ^n) for each point. In one column, each bit of the piece's number turns
  // τ^n by a fixed angle. So a point costs one product, where a sine and a cosine would cost seven.
  template <class Visit>
  LSWM_DEVICE void each_twist(float scale, Visit visit) const {
#pragma unroll
    for (int own = 0; own < kOwnColumns; ++own) {
      const int column = column_ + Held::offset(own);
      const Complex lowest = turned(column * (1 + 4 * reverse_bits(piece_, LEVELS) - kPieces));
      Complex turns[kPieceBits];
#pragma unroll
      for (int bit = 0; bit < kPieceBits; ++bit) turns[bit] = turned(column << (LEVELS + 1 - bit));
#pragma unroll
      for (int piece = 0; piece < 1 << kPieceBits; ++piece) {
        Complex twist = lowest * scale;
#pragma unroll
        for (int bit = kPieceBits - 1; bit >= 0; --bit) {
          if (piece >> bit & 1) twist = twist * turns[bit];  // the compiler shares these products
        }
        visit(piece * kOwnColumns + own, twist);
      }
    }
  }

  const TileFft fft_;
  const int piece_, column_;  // of the thread's first point, once transformed
  float* const held_;
};

// Where a launch is one pass, its blocks are numbered by item, filter and tile.
struct BlockTile : Tile {
  const int item, filter;

  LSWM_DEVICE BlockTile(float* pieces, u32 filters)
      : Tile(pieces, blockIdx.x / kTiles, blockIdx.x % kTiles),
        item(blockIdx.x / kTiles / filters),
        filter(blockIdx.x / kTiles % filters) {}
};

}  // namespace lswm::conv
