// The tiles of the slots that have just reached a multiple of kChunk; often there is none.
// lswm_kernels/conv/decoder/rings.py describes the rings.
//
// The host does not know which tiles are due. So every block looks at every slot, and the groups of
// channels of all due tiles are dealt out to the blocks in turn. A group is as many rows as fill
// the block with 16 points to a thread.
#include "common/decoder.h"
#include "cuda/conv/fft.cuh"

namespace lswm::decoder {

using conv::Complex;

constexpr int kLogPoints = 4, kPoints = 1 << kLogPoints, kLogChunk = 5, kLogBlock = 12;
constexpr int kBlockPoints = 1 << kLogBlock;
static_assert(THREADS * kPoints == kBlockPoints && 1 << kLogChunk == kChunk);

// One group of one slot's tile, with transforms of 2^kLogSize points.
template <int kLogSize>
class Group {
  using Fft = conv::Fft<kLogSize, kLogPoints, kLogSize, 1, false>;
  using Time = typename Fft::TimeLayout;
  using Points = Complex[kPoints];

 public:
  static constexpr int kRows = THREADS / Fft::kThreads;
  static_assert(kRows * Fft::kSharedBytes <= SHARED_BYTES);

  // `thread` is threadIdx.x.
  LSWM_DEVICE Group(const ConvStep& step, i64 slot, const TileAt& at, u32 index, u32 thread)
      : step_(step),
        at_(at),
        in_block_(thread),
        in_team_(thread % Fft::kThreads),
        team_(thread / Fft::kThreads),
        first_(index * kRows),
        rows_(min(kRows, int(step.channels) - first_)),
        chunk_(static_cast<float*>(step.chunk) + slot * kChunk * step.channels + first_),
        ring_(static_cast<float*>(step.ring) + (slot * step.channels + first_) * step.span),
        fft_(shared_memory<u8>() + team_ * Fft::kSharedBytes, in_team_) {}

  // `scratch` holds a ring's row, for a tile that is larger than the transform.
  LSWM_DEVICE void run(float* scratch) const {
    move_chunk<true>(at_.from + at_.size - kChunk);
    // The ring has its last inputs before they are read. Also, the last group's transform has read
    // its shared memory before this one writes there.
    __syncthreads();
    if constexpr (IN_PIECES && kLogSize == kLogBlock) {
      at_.size > kBlockPoints ? share_in_pieces(scratch) : share();
    } else {
      share();
    }
    __syncthreads();  // the ring has its results before the next chunk is taken from it
    move_chunk<false>(at_.to);
  }

 private:
  // Between the chunk and the ring's places from `start` on. A warp takes a row at a time.
  template <bool kToRing>
  LSWM_DEVICE void move_chunk(i64 start) const {
    constexpr int kWarps = THREADS / 32, kTurns = (kRows + kWarps - 1) / kWarps;
    const int warp = in_block_ / 32, place = in_block_ % 32;
    float* const in_chunk = chunk_ + place * step_.channels + warp;
    float* const in_ring = ring_ + warp * step_.span + start + place;
    float values[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const float* from = kToRing ? in_chunk + i * kWarps : in_ring + i * kWarps * step_.span;
      values[i] = warp + i * kWarps < rows_ ? load_global(from) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      float* to = kToRing ? in_ring + i * kWarps * step_.span : in_chunk + i * kWarps;
      store_global_if(warp + i * kWarps < rows_, to, values[i]);
    }
  }

  // A thread reads and writes the same places of a row, so a tile can replace its own inputs.
  LSWM_DEVICE float* own_places() const {
    return ring_ + team_ * step_.span + Time::first(in_team_);
  }

  // A team past the last channel works on zeros, to keep the barriers whole.
  LSWM_DEVICE void read(float (&values)[kPoints], const float* from, bool wanted = true) const {
    wanted &= team_ < rows_;
#pragma unroll
    for (int j = 0; j < kPoints; ++j)
      values[j] = wanted ? load_global(from + Time::offset(j)) : 0.0f;
  }

  LSWM_DEVICE void write(const float (&values)[kPoints], float* to) const {
#pragma unroll
    for (int j = 0; j < kPoints; ++j)
      store_global_if(team_ < rows_, to + Time::offset(j), values[j]);
  }

  // Multiplies x's spectrum by the filter's points from `first_point` on.
  template <bool kReal>
  LSWM_DEVICE void filter(Points& x, i64 first_point) const {
    const u32 sharers = u32(step_.channels) / u32(step_.filters);
    const i64 index = (first_ + min(team_, rows_ - 1)) / sharers;
    const Complex* points = static_cast<const Complex*>(step_.spectra) + index * 2 * step_.span +
                            at_.size + first_point + Fft::SpectrumLayout::first(in_team_);
    static_assert(Fft::SpectrumLayout::offset(kPoints - 1) == kPoints - 1);
    fft_.template forward<kReal>(x);
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const auto pair = load_global(reinterpret_cast<const conv::ComplexPair*>(points + j));
      x[j] = x[j] * pair.at[0];
      x[j + 1] = x[j + 1] * pair.at[1];
    }
    fft_.inverse(x);
  }

  LSWM_DEVICE void share() const {
    float values[kPoints];
    Points x;
    read(values, own_places() + at_.from);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) x[j] = {values[j], 0.0f};
    filter<true>(x, 0);
    read(values, own_places() + at_.to, !at_.overwrites);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) values[j] += x[j].re;
    write(values, own_places() + at_.to);
  }

  // For a row of several stretches of the transform's size m. Piece r of its spectrum belongs to
  // the row modulo X^m − ρ, which is the sum of the stretches times powers of ρ. A twist by τ^n
  // makes that an ordinary transform, as in csrc/cuda/conv/tile.cuh. Each piece reads the whole row
  // and adds to all of it: that is quadratic in the pieces, but such tiles are rare.
  LSWM_DEVICE void share_in_pieces(float* scratch) const {
    const int pieces = at_.size >> kLogBlock, first = Time::first(in_team_);
    float* const inputs = scratch + first;
    float values[kPoints];
#pragma unroll 1
    for (int s = 0; s < pieces; ++s) {
      read(values, own_places() + at_.from + s * kBlockPoints);
      write(values, inputs + s * kBlockPoints);
    }
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      int rho = 1;  // ρ's angle, in 1 / (4 · pieces) of a turn: 1 + 4 · the piece's bits reversed
      for (int bit = 1, reversed = 2 * pieces; bit < pieces; bit *= 2, reversed /= 2) {
        rho += piece & bit ? reversed : 0;
      }
      const auto power = [&](int s) { return root(s * rho & (4 * pieces - 1), pieces); };
      const auto twist = [&](int j) {
        return root((first + Time::offset(j)) * (rho - pieces), at_.size);
      };
      Points x = {};
#pragma unroll 1
      for (int s = 0; s < pieces; ++s) {
        read(values, inputs + s * kBlockPoints);
        const Complex w = power(s);
#pragma unroll
        for (int j = 0; j < kPoints; ++j) x[j] = x[j] + w * values[j];
      }
#pragma unroll
      for (int j = 0; j < kPoints; ++j) x[j] = x[j] * twist(j);
      filter<false>(x, piece * kBlockPoints);
#pragma unroll
      for (int j = 0; j < kPoints; ++j) x[j] = times_conjugate(x[j], twist(j));
#pragma unroll 1
      for (int s = 0; s < pieces; ++s) {
        float* const due = own_places() + at_.to + s * kBlockPoints;
        read(values, due, piece > 0 || !at_.overwrites);
        const Complex w = power(s);
#pragma unroll
        for (int j = 0; j < kPoints; ++j) values[j] += times_conjugate(x[j], w).re;
        write(values, due);
      }
    }
  }

  // exp(2πi · steps / (4 · size)), where `size` is a power of two.
  LSWM_DEVICE static Complex root(int steps, int size) {
    const float step = __uint_as_float(0x7e800000 - __float_as_uint(size));  // exactly 1 / 2·size
    Complex w;
    sincospif(steps * step, &w.im, &w.re);
    return w;
  }

  const ConvStep& step_;
  const TileAt& at_;
  const u32 in_block_, in_team_;
  const int team_, first_, rows_;
  float *const chunk_, *const ring_;
  const Fft fft_;
};

// Runs this block's groups of a tile. `turn` is how many groups go to other blocks before its next.
template <int kLogSize = kLogChunk>
LSWM_DEVICE void run_tile(const ConvStep& step, u32 slot, const TileAt& at, u32& turn,
                          float* scratch) {
  if constexpr (kLogSize < LOG_LARGEST) {
    if (at.size > 1 << kLogSize) return run_tile<kLogSize + 1>(step, slot, at, turn, scratch);
  }
  constexpr int kRows = Group<kLogSize>::kRows;
  const u32 groups = (u32(step.channels) + kRows - 1) / kRows;
#pragma unroll 1
  for (; turn < groups; turn += gridDim.x) {
    // The top bit is always 0, but the compiler cannot know that. Otherwise it would compute every
    // size's addresses before the loops, and run out of registers.
    Group<kLogSize>(step, slot, at, turn, threadIdx.x + (turn >> 31)).run(scratch);
  }
  turn -= groups;
}

}  // namespace lswm::decoder

using namespace lswm;
using namespace lswm::decoder;

// `reached` is from conv_step.cu. With IN_PIECES, `scratch` is [blocks, span].
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    conv_tiles(ConvStep step, const i64* reached, float* scratch) {
  const u32 lane = threadIdx.x % 32;
  u32 turn = blockIdx.x;
  // Each warp looks at the same 32 slots, so the whole block takes one path.
#pragma unroll 1
  for (u32 first = 0; first < step.slots; first += 32) {
    const i64 t = first + lane < step.slots ? load_global(reached + first + lane) : 0;
    store_global_if(t != 0 && blockIdx.x == 0 && threadIdx.x < 32, step.positions + first + lane,
                    t);
    u32 waiting = t != 0 && t % kChunk == 0 ? lane + 1 : 0;
#pragma unroll 1
    while (const u32 next = warp_max(waiting)) {
      if (waiting == next) waiting = 0;
      const u32 slot = first + next - 1;
      const TileAt at(load_global(reached + slot), step.span);
      run_tile(step, slot, at, turn, IN_PIECES ? scratch + blockIdx.x * step.span : nullptr);
    }
  }
}
