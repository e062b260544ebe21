// How a block or a cluster cuts a head's weights into the 16 × 16 tiles of the tensor cores.
//
// A warp computes one or two octets: groups of eight output features. A tile stacks one octet's
// rows from two sources, and each row of the batch takes two of the product's eight columns. So a
// lane receives a 2 × 2 block of sums for one feature of one row:
//
//   16-bit   also TF32: two matrices by their two operands; the diagonal holds both products
//   fp32     a matrix's high and low f16 part by its operand's; the four add up to the product
//
// That wastes half of each product, but leaves all of a feature's sums in one lane. A team of eight
// rows has no columns to waste. Its warps work in couples, which share 16 features: each takes one
// of every two matrices, and a tile stacks that matrix's even and odd features.
//
// A band is the row of such tiles across the whole width.
#pragma once

#include "cuda/recurrence/settings.cuh"
#include "cuda/recurrence/splitter.cuh"

namespace lswm {

constexpr int kOctets = OCTETS;  // per warp; two take its even and its odd features
constexpr bool kCoupled = COUPLED;
constexpr bool kScaled = kFp32 || kTf32;
using Half = Select<kScaled, f16, Element>;

constexpr int kMatricesPerBand = kFp32 ? 1 : 2;
constexpr int kBands = kMatrices / kMatricesPerBand;
constexpr int kTiles = kWidth / 16 * kBands * kOctets;  // per warp
constexpr int kTeamThreads = kWidth / 8 / kOctets * 32;

// The tile for input features 16k to 16k + 15.
LSWM_DEVICE constexpr int tile_index(int k, int band, int octet) {
  return (k * kBands + band) * kOctets + octet;
}

LSWM_DEVICE int feature_of(int warp, int octet, int g) { return (warp * 8 + g) * kOctets + octet; }
LSWM_DEVICE int coupled_feature_of(int warp, int g) { return warp / 2 * 16 + 2 * g; }

// If kScaled, what to multiply the f16 parts of one row of a matrix by.
LSWM_DEVICE float* row_scale(const Workspace& workspace, i64 head, int matrix, int feature) {
  return workspace.scales + (head * kMatrices + matrix) * kWidth + feature;
}

}  // namespace lswm
