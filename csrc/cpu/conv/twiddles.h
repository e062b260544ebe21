// The shape of a transform, and its roots of unity, which are worked out in double and rounded
// once.
//
// The transform factors X^M − i down a tree, by the splits of butterflies.h. Passes over memory
// take it down to leaves, which fit in the registers. A leaf has three more splits: across its
// vectors, across the 16-byte blocks of each vector, and across the lanes of each block.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <vector>

#include "butterflies.h"

namespace lswm::conv {

// With 16 registers a leaf spills, but a smaller one would wait on its own results for longer.
constexpr int kLeafVectors = 8;
// A pass works on values that take half of the registers.
constexpr int kLargestPassRadix = kVectorRegisters / 4;
constexpr int kBlocks = LSWM_VECTOR_BYTES / 16;

template <class T>
constexpr int kBlockLanes = kLanes<T> / kBlocks;

template <class T>
constexpr int kLeafSize = kLeafVectors * kLanes<T>;

// ρ^1 to ρ^7, for a split whose lanes all belong to one node of the tree.
template <class T>
struct Powers {
  T re[7], im[7];
};

template <class T>
struct LeafTwiddles {
  // A block's lanes share their twiddles, so each lane of these holds another one. In order, the
  // values are the real and imaginary part of each power of each split.
  static constexpr int kBlockValues = kLeafVectors / kBlocks * (kBlocks - 1) * 2;

  Powers<T> across_vectors;
  Vector<T> across_blocks[std::max<int>(1, ceil_div(kBlockValues, kBlockLanes<T>))];
  ComplexOf<Vector<T>> across_lanes[kLeafVectors / kBlockLanes<T>][kBlockLanes<T> - 1];
};

template <class T>
struct Pass {
  int radix;
  int64_t part;                  // the points in each of a node's children
  std::vector<Powers<T>> nodes;  // node n's children are radix·n + k in the next pass
};

template <class T>
class Twiddles {
 public:
  // Kept for later calls. Sizes grow geometrically, so the largest few take most of the memory.
  static const Twiddles& of_size(int64_t size) {
    static std::mutex mutex;
    static auto& kept = *new std::map<int64_t, const Twiddles>;  // threads may outlive `exit`
    const std::lock_guard<std::mutex> lock(mutex);
    return kept.try_emplace(size, size).first->second;
  }

  explicit Twiddles(int64_t size) {
    std::vector<double> angles = {0.25};  // of each node X^m − c: c's, in turns
    while (size > kLeafSize<T>) {
      const int radix = radix_for(size / kLeafSize<T>);
      Pass<T>& pass = passes.emplace_back(Pass<T>{radix, size /= radix, {}});
      std::vector<double> children;
      for (const double angle : angles) {
        pass.nodes.push_back(powers(angle / radix));
        for (int k = 0; k < radix; ++k) children.push_back(child(angle, k, radix));
      }
      angles = std::move(children);
    }
    leaves.reserve(angles.size());
    for (const double angle : angles) leaves.push_back(leaf(angle));
  }

  std::vector<Pass<T>> passes;
  std::vector<LeafTwiddles<T>> leaves;

 private:
  static int radix_for(int64_t leaves) {
    if (leaves % 3 == 0) return 3;
    if (leaves % 5 == 0) return 5;
    // A radix of 2 would do too little arithmetic for its stores.
    return std::min<int64_t>(leaves, leaves == 16 ? 4 : kLargestPassRadix);
  }

  static double child(double angle, int place, int radix) {
    return (angle + remainder_at(place, radix)) / radix;
  }

  static ComplexOf<T> root(double turns) {
    constexpr double kFullTurn = 6.283185307179586477;
    return {T(std::cos(kFullTurn * turns)), T(std::sin(kFullTurn * turns))};
  }

  static Powers<T> powers(double turns) {
    Powers<T> result;
    for (int n = 0; n < 7; ++n) {
      const ComplexOf<T> power = root((n + 1) * turns);
      result.re[n] = power.re, result.im[n] = power.im;
    }
    return result;
  }

  // Before each split, the transform transposes a square. That gives each block, or each lane of a
  // block, the node that one whole vector of the square had.
  static LeafTwiddles<T> leaf(double angle) {
    constexpr int kWidth = kBlockLanes<T>;
    LeafTwiddles<T> result = {powers(angle / kLeafVectors), {}, {}};
    for (int block = 0; block < kBlocks; ++block) {
      int value = 0;
      for (int vector = 0; vector < kLeafVectors; ++vector) {
        const int k = vector % kBlocks;
        const double parent = child(angle, vector - k + block, kLeafVectors);
        if (k > 0) {
          const ComplexOf<T> power = root(k * parent / kBlocks);
          for (const T part : {power.re, power.im}) {
            result.across_blocks[value / kWidth][block * kWidth + value % kWidth] = part;
            ++value;
          }
        }
        for (int n = 1; n < kWidth; ++n) {
          const ComplexOf<T> power = root(n * child(parent, k, kBlocks) / kWidth);
          ComplexOf<Vector<T>>& to = result.across_lanes[vector / kWidth][n - 1];
          const int lane = block * kWidth + vector % kWidth;
          to.re[lane] = power.re, to.im[lane] = power.im;
        }
      }
    }
    return result;
  }
};

}  // namespace lswm::conv
