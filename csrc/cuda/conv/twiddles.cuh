// The transform's roots of unity. The compiler works them out in float64 and rounds them once, so
// they are part of each kernel's image: nothing is allocated, cached or shared between streams.
//
// The transform factors X^M − i down a binary tree. A node X^2m − w² has the children X^m − w and
// X^m + w, and w is its twiddle. Node n at depth d has w = exp(2πi · (¼ + reversed n) / 2^(d+1)),
// whatever M is, and its right-hand sibling has i·w.
#pragma once

#include "cuda/conv/complex.cuh"

namespace lswm::conv {

LSWM_DEVICE constexpr int reverse_bits(int value, int bits) {
  int reversed = 0;
  for (int bit = 0; bit < bits; ++bit) reversed |= (value >> bit & 1) << (bits - 1 - bit);
  return reversed;
}

LSWM_DEVICE constexpr Complex twiddle(int depth, int node) {
  const double angle = 3.14159265358979323846 * (0.25 + reverse_bits(node, depth)) / (1 << depth);
  double cosine = 1, sinc = 1;  // by Taylor series, which end below 1e-15 for angles up to π
  for (int n = 26; n > 0; n -= 2) {
    cosine = 1 - cosine * angle * angle / (n * (n - 1));
    sinc = 1 - sinc * angle * angle / (n * (n + 1));
  }
  return {static_cast<float>(cosine), static_cast<float>(sinc * angle)};
}

// For each node at kDepth, the twiddles of the kLevels levels from it down. Right-hand siblings
// are left out. Neighbouring threads have neighbouring nodes, and read two slots at once.
template <int kDepth, int kLevels>
struct TwiddleTable {
  static constexpr int kSlots = 1 << (kLevels - 1);
  ComplexPair pairs[(kSlots + 1) / 2][1 << kDepth];

  LSWM_DEVICE static constexpr int slot(int level, int branch) {
    return ((1 << level) + branch) / 2;
  }

  LSWM_DEVICE static constexpr TwiddleTable make() {
    TwiddleTable table = {};
    for (int node = 0; node < 1 << kDepth; ++node) {
      for (int level = 0; level < kLevels; ++level) {
        for (int branch = 0; branch < 1 << level; branch += 2) {
          const int at = slot(level, branch);
          table.pairs[at / 2][node].at[at % 2] = twiddle(kDepth + level, (node << level) + branch);
        }
      }
    }
    return table;
  }
};

// Never written. Were it const, the compiler would hold its values in registers from the forward
// transform to the inverse, and spill.
template <int kDepth, int kLevels>
__device__ TwiddleTable<kDepth, kLevels> twiddle_table = TwiddleTable<kDepth, kLevels>::make();

// One node's share of the table, in registers. The root's are the same for every thread, and
// become immediate operands.
template <int kDepth, int kLevels>
class Twiddles {
  using Table = TwiddleTable<kDepth, kLevels>;
  ComplexPair pairs_[(Table::kSlots + 1) / 2];

 public:
  LSWM_DEVICE explicit Twiddles(u32 node) {
#pragma unroll
    for (int i = 0; i < (Table::kSlots + 1) / 2; ++i) {
      if constexpr (kDepth == 0) {
        constexpr Table kRoot = Table::make();
        pairs_[i] = kRoot.pairs[i][0];
      } else {
        pairs_[i] = twiddle_table<kDepth, kLevels>.pairs[i][node];
      }
    }
  }

  LSWM_DEVICE Complex at(int level, int branch) const {
    const int slot = Table::slot(level, branch);
    const Complex left = pairs_[slot / 2].at[slot % 2];
    return branch % 2 ? Complex{-left.im, left.re} : left;
  }
};

}  // namespace lswm::conv
