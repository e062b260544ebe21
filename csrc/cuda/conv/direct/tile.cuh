// Moves tiles of [samples, channels, L] tensors between memory and a block's threads. The launch
// plan sets the macros.
//
// A tile is 32 channels by THREADS / 2 positions. A lane takes one channel, and a warp one run of
// 16 positions. The block owns OWN_RUNS runs; it also reads LEAD_RUNS before them and the rest
// after them. Every tensor passes through shared memory as it lies in its own memory, so accesses
// coalesce whether its positions or its channels are neighbours.
#pragma once

#include "cuda/elements.cuh"

namespace lswm::conv {

constexpr int kChannels = 32, kRun = 16, kRuns = THREADS / 32, kPositions = kRuns * kRun;
constexpr int kOwnBegin = LEAD_RUNS * kRun, kHop = OWN_RUNS * kRun, kOwnEnd = kOwnBegin + kHop;
using Run = float[kRun];

// "Vectors" means that every 16 bytes along the last dimension are aligned, and all inside the
// tensor or all outside. Otherwise any strides will do.
enum class Layout {
  kAbsent,
  kChannelFirst,
  kChannelFirstVectors,
  kChannelLast,
  kChannelLastVectors
};

struct Strided {
  ELEMENT* data;
  i64 sample_stride, channel_stride, position_stride;
};

// The items of 32 channels are their tiles, by sample and then by position. They are dealt out in
// turn to `parts` blocks, so tiles that overlap are read at about the same time, and meet in L2.
struct Tiling {
  i64 channels, length, items, parts;
};

LSWM_DEVICE u32 lane() { return threadIdx.x % 32; }
LSWM_DEVICE u32 warp() { return threadIdx.x / 32; }

// Whether this warp's run is owned, or is at most so many runs before or after those that are.
LSWM_DEVICE bool run_is_within(int before = 0, int after = 0) {
  return warp() - (LEAD_RUNS - before) < u32(before + OWN_RUNS + after);
}

// Neighbouring blocks take neighbouring channels.
struct Share {
  u32 first_channel, part;

  LSWM_DEVICE explicit Share(const Tiling& tiling) {
    const u32 across = (u32(tiling.channels) + kChannels - 1) / kChannels;
    first_channel = blockIdx.x % across * kChannels, part = blockIdx.x / across;
  }
};

struct Tile {
  u32 channels, length, first_channel, sample;
  int origin;  // its first position in the row

  LSWM_DEVICE Tile(const Tiling& tiling, const Share& share, u32 item)
      : channels(tiling.channels), length(tiling.length), first_channel(share.first_channel) {
    const u32 per_row = (length + kHop - 1) / kHop;
    sample = item / per_row, origin = item % per_row * kHop - kOwnBegin;
  }
};

// Each channel's positions are padded by one vector, which spreads the lanes over the banks.
constexpr int kVector = 16 / sizeof(ELEMENT), kPitch = kPositions + kVector;
constexpr int kStageBytes = kChannels * kPitch * sizeof(ELEMENT);

// One tensor's tile, kAt bytes into shared memory. An absent tensor reads as ones.
template <Layout kLayout, int kAt>
class Stage {
 public:
  static constexpr bool kPresent = kLayout != Layout::kAbsent;

  // Starts to fetch the tile's positions kBegin to kEnd. Beyond the tensor they are zero.
  template <int kBegin = 0, int kEnd = kPositions>
  LSWM_DEVICE static void fetch(const Strided& from, const Tile& tile) {
    each_access<kBegin, kEnd>(from, tile, [](Access* cell, Access* global, bool inside) {
      if constexpr (sizeof(Access) >= 4) {
        copy_async(cell, global, inside);
      } else {
        store_shared(cell, inside ? load_global(global) : Access{});
      }
    });
  }

  // Stores the positions that the block owns.
  LSWM_DEVICE static void flush(const Strided& to, const Tile& tile) {
    each_access<kOwnBegin, kOwnEnd>(to, tile, [](Access* cell, Access* global, bool inside) {
      store_global_if(inside, global, load_shared(cell));
    });
  }

  // Multiplies by this thread's run.
  LSWM_DEVICE static void scale(Run& values) {
    if constexpr (kPresent) {
#pragma unroll
      for (int i = 0; i < kRun; i += kAlongRun) {
        const Piece piece = load_shared(piece_at(i));
#pragma unroll
        for (int k = 0; k < kAlongRun; ++k) values[i + k] *= piece[k];
      }
    }
  }

  LSWM_DEVICE static void read(Run& values) {
#pragma unroll
    for (float& value : values) value = 1;
    scale(values);
  }

  LSWM_DEVICE static void write(const Run& values) {
    if constexpr (kPresent) {
#pragma unroll
      for (int i = 0; i < kRun; i += kAlongRun) store_shared(piece_at(i), Piece::from(values + i));
    }
  }

 private:
  static constexpr bool kLast = kLayout >= Layout::kChannelLast;
  static constexpr bool kVectors =
      kLayout == Layout::kChannelFirstVectors || kLayout == Layout::kChannelLastVectors;
  static constexpr int kAccess = kVectors ? kVector : 1, kAlongRun = kLast ? 1 : kVector;
  using Access = Packed<ELEMENT, kAccess>;
  using Piece = Packed<ELEMENT, kAlongRun>;

  LSWM_DEVICE static ELEMENT* cell(u32 channel, u32 position) {
    ELEMENT* const cells = shared_memory<ELEMENT>() + kAt / sizeof(ELEMENT);
    return cells + (kLast ? position * kChannels + channel : channel * kPitch + position);
  }

  LSWM_DEVICE static Piece* piece_at(int i) {
    return reinterpret_cast<Piece*>(cell(lane(), warp() * kRun + i));
  }

  // A line is what lies together in memory: a channel's positions, or a position's channels.
  // Neighbouring lanes take up to 128 bytes of one line.
  template <int kBegin, int kEnd, class Visit>
  LSWM_DEVICE static void each_access(const Strided& tensor, const Tile& tile, Visit visit) {
    constexpr int kLines = kLast ? kEnd - kBegin : kChannels;
    constexpr int kWidth = kLast ? kChannels : kEnd - kBegin;
    constexpr int kLanes = !kVectors ? 32 : kLast ? kChannels / kVector : 8;
    if constexpr (kPresent) {
      const u32 first_line = threadIdx.x / kLanes, first_column = threadIdx.x % kLanes * kAccess;
      const u32 channel = kLast ? first_column : first_line;
      const u32 position = kBegin + (kLast ? first_line : first_column);
      const int in_row = tile.origin + position;
      const i64 channel_stride = kLast && kVectors ? 1 : tensor.channel_stride;
      const i64 position_stride = !kLast && kVectors ? 1 : tensor.position_stride;
      ELEMENT* const first = tensor.data + tile.sample * tensor.sample_stride +
                             (tile.first_channel + channel) * channel_stride +
                             in_row * position_stride;
#pragma unroll
      for (int line = 0; line < kLines; line += THREADS / kLanes) {
#pragma unroll
        for (int column = 0; column < kWidth; column += kLanes * kAccess) {
          if (first_line + line >= kLines || first_column + column >= kWidth) continue;
          const int down = kLast ? column : line, along = kLast ? line : column;
          visit(reinterpret_cast<Access*>(cell(channel + down, position + along)),
                reinterpret_cast<Access*>(first + down * channel_stride + along * position_stride),
                tile.first_channel + channel + down < tile.channels &&
                    u32(in_row + along) < tile.length);
        }
      }
    }
  }
};

}  // namespace lswm::conv
