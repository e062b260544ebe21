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

using TileFft = Fft<LOG_SIZE, LOG_POINTS, LEVELS, 1, BY_PLANES>;
using Points = TileFft::Points;
static_assert(THREADS == TileFft::kThreads && SHARED_BYTES == TileFft::kSharedBytes);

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

// Blocks are numbered by item, filter and tile. `pieces` is [item, filter, piece, 2m], with the
// real parts before the imaginary ones.
class Tile {
  using Held = TileFft::SpectrumLayout;

 public:
  LSWM_DEVICE Tile(float* pieces, u32 filters)
      : item(blockIdx.x / kTiles / filters),
        filter(blockIdx.x / kTiles % filters),
        first(in_row(TileFft::TimeLayout::first(threadIdx.x)) + blockIdx.x % kTiles * kColumns),
        fft_(shared_memory<u8>(), threadIdx.x),
        piece_(Held::first(threadIdx.x) / kColumns),
        column_(Held::first(threadIdx.x) % kColumns + blockIdx.x % kTiles * kColumns),
        held_(pieces + (static_cast<i64>(blockIdx.x / kTiles) * kPieces + piece_) * 2 * kPieceSize +
              column_) {}

  // Transforms the tile, and writes it to the pieces.
  template <bool kReal>
  LSWM_DEVICE void split(Points& x) const {
    fft_.forward<kReal>(x);
#pragma unroll
    for (int j = 0; j < TileFft::kPoints; ++j) {
      const Complex twisted = x[j] * twist(j);
      store_global(real_part(j), twisted.re);
      store_global(real_part(j) + kPieceSize, twisted.im);
    }
  }

  // Undoes `split`.
  LSWM_DEVICE void merge(Points& x) const {
#pragma unroll
    for (int j = 0; j < TileFft::kPoints; ++j) {
      x[j] = {load_global(real_part(j)), load_global(real_part(j) + kPieceSize)};
    }
#pragma unroll
    for (int j = 0; j < TileFft::kPoints; ++j) x[j] = x[j] * conjugate(twist(j)) * (1.0f / kPieces);
    fft_.inverse(x);
  }

  const int item, filter, first;

 private:
  LSWM_DEVICE float* real_part(int j) const {
    return held_ + Held::offset(j) / kColumns * 2 * kPieceSize + Held::offset(j) % kColumns;
  }

  // τ^n. Its angle is a whole number of steps below 2^24, so the argument is exact.
  LSWM_DEVICE Complex twist(int j) const {
    const int reversed =
        reverse_bits(piece_, LEVELS) + reverse_bits(Held::offset(j) / kColumns, LEVELS);
    const int steps = (column_ + Held::offset(j) % kColumns) * (1 + 4 * reversed - kPieces);
    Complex power;
    sincospif(steps * (0.5f / TilePlace::kHalf), &power.im, &power.re);
    return power;
  }

  const TileFft fft_;
  const int piece_, column_;  // of the thread's first point, once transformed
  float* const held_;
};

}  // namespace lswm::conv
