// What the launch code specialises a kernel on, and the order of the matrices within a step.
#pragma once

#include "cuda/recurrence/arithmetic.cuh"

namespace lswm {

using Element = ELEMENT;
// Tensors of floats are multiplied in one of two ways. With TF32, weights and operands are scaled
// by powers of two and rounded to f16, which has the same mantissa, and go the way of 16 bits.
constexpr bool kTf32 = TF32, kFp32 = kSame<Element, float> && !kTf32;
constexpr int kWidth = WIDTH;  // of a head, padded with zeros

// A step has two matrix phases, and a team exchanges operands before each. The forward runs the
// cell phase first. The backward runs it last, and multiplies deltas by the transposed matrices.
//
//   phase    matrices          forward operands      backward operands
//   cell     Wk, Wv, Wf, Wi    u ss(k), u ss(v), u   the deltas of k, v, f and i
//   output   Wo, Wq            c, u ss(q)            the deltas of o and q
enum Phase { kCellPhase, kOutputPhase };

template <Phase kPhase>
constexpr int kFirstPosition = kPhase == kCellPhase ? 0 : 4;
template <Phase kPhase>
constexpr int kMatricesIn = kPhase == kCellPhase ? 4 : 2;

// The matrices in the order of that table.
LSWM_DEVICE constexpr Matrix matrix_at(int position) {
  constexpr u32 kOrder = kWk | kWv << 4 | kWf << 8 | kWi << 12 | kWo << 16 | kWq << 20;
  return Matrix(kOrder >> 4 * position & 15);  // an array would go to local memory
}

// A lane's share of the 512 bytes of weights that one `mma` multiplies by.
using Tile = Vector<u32, 4>;

// The device memory that a sweep needs beside its tensors.
struct Workspace {
  Tile* tiles;    // [heads, tiles of a thread, threads of a team], written by pack.cu
  float* scales;  // of fp32 weights that are held as f16
  u32* rings;     // a grid's operands, for each team; see ring.cuh
  u32* parked;    // for a grid that takes turns; see carried.cuh
};

}  // namespace lswm
