// The FFT of one row, vectorised along the row.
//
// As on the GPU, this is Crandall's right-angle transform. 2M real values become the M complex
// points x[n] + i·x[M + n], the coefficients of a polynomial that is then evaluated at the roots of
// X^M = i. Multiplying two such spectra convolves the real rows modulo X^2M + 1.
//
// The transform goes depth first down the tree of twiddles.h, so each part of a row is finished
// while it is in cache. A subtree that fits in the registers is a leaf. There the caller completes
// the transform, multiplies spectra and starts the inverse, all without a store. Spectra stay in
// the order in which a leaf produces them.
#pragma once

#include <initializer_list>

#include "butterflies.h"
#include "elements.h"
#include "twiddles.h"

namespace lswm::conv {

template <class T>
struct Leaf {
  Points<T> at[kLeafVectors];
};

// A row that is being transformed in place.
template <class T>
struct Signal {
  T *re, *im;
  bool real;     // the imaginary parts count as zero going in, and are not computed coming out
  bool forward;  // which of the two directions it takes
  bool inverse;
};

template <class T>
class Fft {
 public:
  // `size` is 1, 3 or 5 times a power of two that is at least a leaf's size.
  explicit Fft(int64_t size)
      : size_(size), table_(&Twiddles<T>::of_size(size)), leaves_(table_->leaves.data()) {}

  int64_t size() const { return size_; }

  // Takes the signals down to each leaf, calls visit(leaf's number), and takes them back up. They
  // go together so that a leaf's twiddles and spectra are fetched once for all of them.
  template <class Visit>
  void for_each_leaf(std::initializer_list<Signal<T>> signals, Visit visit) const {
    if (size_ > kLeafSize<T>) return descend(signals, table_->passes.data(), 0, visit);
    for (const Signal<T>& x : signals) {
      if (x.forward && x.real) std::memset(x.im, 0, kLeafSize<T> * sizeof(T));
    }
    visit(0);
  }

  // The last levels of the forward transform.
  LSWM_INLINE Leaf<T> finish(const Signal<T>& signal, int64_t leaf) const {
    const LeafTwiddles<T>& twiddles = leaves_[leaf];
    const T *const re = of_leaf(signal.re, leaf), *const im = of_leaf(signal.im, leaf);
    Leaf<T> x;
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; ++j) {
      x.at[j] = {load(re + j * kLanes<T>), load(im + j * kLanes<T>)};
    }
    split<T>(x.at, powers_of(twiddles.across_vectors));
    across_blocks<false>(x, twiddles);
    across_lanes<false>(x, twiddles);
    return x;
  }

  // Undoes `finish`. The whole inverse leaves the values multiplied by the transform's size.
  LSWM_INLINE void start_inverse(Leaf<T> x, const Signal<T>& signal, int64_t leaf) const {
    const LeafTwiddles<T>* twiddles = leaves_ + leaf;
    // Hides that these are `finish`'s twiddles, which are cheaper to load again than to spill.
    asm("" : "+r"(twiddles));
    across_lanes<true>(x, *twiddles);
    across_blocks<true>(x, *twiddles);
    join<T>(x.at, powers_of(twiddles->across_vectors));
    T *const re = of_leaf(signal.re, leaf), *const im = of_leaf(signal.im, leaf);
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; ++j) {
      store(re + j * kLanes<T>, x.at[j].re);
      store(im + j * kLanes<T>, x.at[j].im);
    }
  }

  // Puts a leaf's points from the tree's order into the order in which `finish` leaves them.
  LSWM_INLINE static void arrange(Leaf<T>& x) {
    transpose_squares<kBlocks, kBlockLanes<T>>(x);
    transpose_squares<kBlockLanes<T>, 1>(x);
  }

 private:
  LSWM_INLINE static T* of_leaf(T* values, int64_t leaf) {
    values += leaf * kLeafSize<T>;
    asm("" : "+r"(values));  // or GCC keeps an address for each vector, and spills them
    return values;
  }

  LSWM_INLINE static auto powers_of(const Powers<T>& powers) {
    return [&powers](int n) LSWM_INLINE {
      return Points<T>{broadcast(powers.re[n - 1]), broadcast(powers.im[n - 1])};
    };
  }

  template <class Visit>
  void descend(std::initializer_list<Signal<T>> signals, const Pass<T>* pass, int64_t node,
               Visit& visit) const {
    for (const Signal<T>& x : signals) {
      if (x.forward) run<false>(*pass, node, x);
    }
    for (int64_t child = node * pass->radix; child < (node + 1) * pass->radix; ++child) {
      pass->part == kLeafSize<T> ? visit(child) : descend(signals, pass + 1, child, visit);
    }
    for (const Signal<T>& x : signals) {
      if (x.inverse) run<true>(*pass, node, x);
    }
  }

  template <bool kInverse>
  LSWM_INLINE static void run(const Pass<T>& pass, int64_t node, const Signal<T>& x) {
    const int64_t first = node * pass.radix * pass.part;
    const auto with = [&](auto radix) LSWM_INLINE {
      (x.real && pass.nodes.size() == 1 ? sweep<radix(), kInverse, true>
                                        : sweep<radix(), kInverse, false>)(x.re + first,
                                                                           x.im + first, pass.part,
                                                                           pass.nodes[node]);
    };
    switch (pass.radix) {
      case 2:
        return with(std::integral_constant<int, 2>());
      case 3:
        return with(std::integral_constant<int, 3>());
      case 4:
        return with(std::integral_constant<int, 4>());
      case 5:
        return with(std::integral_constant<int, 5>());
      default:
        return with(std::integral_constant<int, kLargestPassRadix>());
    }
  }

  // Splits or joins each set of kRadix vectors that lie `part` apart.
  template <int kRadix, bool kInverse, bool kReal>
  static void sweep(T* re, T* im, int64_t part, const Powers<T>& powers) {
    Points<T> held[kRadix];
    LSWM_UNROLL
    for (int n = 1; n < kRadix; ++n) held[n] = powers_of(powers)(n);
    const auto power = [&](int n) LSWM_INLINE { return held[n]; };
    for (const T* const end = re + part; re < end; re += kLanes<T>, im += kLanes<T>) {
      Points<T> x[kRadix];
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) {
        x[j] = {load(re + j * part), kReal && !kInverse ? Vector<T>{} : load(im + j * part)};
      }
      kInverse ? join<T>(x, power) : split<T, kReal>(x, power);
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) {
        store(re + j * part, x[j].re);
        if (!(kReal && kInverse)) store(im + j * part, x[j].im);
      }
    }
  }

  template <bool kInverse>
  LSWM_INLINE static void across_blocks(Leaf<T>& x, const LeafTwiddles<T>& twiddles) {
    if constexpr (kBlocks > 1) {
      within_vectors<kInverse, kBlocks, kBlockLanes<T>>(x, [&](int square, int n) LSWM_INLINE {
        const int value = 2 * (square * (kBlocks - 1) + n - 1), lane = value % kBlockLanes<T>;
        const Vector<T> values = twiddles.across_blocks[value / kBlockLanes<T>];
        return Points<T>{spread<kBlockLanes<T>>(values, lane),
                         spread<kBlockLanes<T>>(values, lane + 1)};
      });
    }
  }

  template <bool kInverse>
  LSWM_INLINE static void across_lanes(Leaf<T>& x, const LeafTwiddles<T>& twiddles) {
    within_vectors<kInverse, kBlockLanes<T>, 1>(
        x, [&](int square, int n) LSWM_INLINE { return twiddles.across_lanes[square][n - 1]; });
  }

  // A split whose kRadix parts, of kPart lanes each, lie side by side in a vector. Transposing
  // kRadix vectors puts each part in a vector of its own. power(square, n) is ρ^n.
  template <bool kInverse, int kRadix, int kPart, class Power>
  LSWM_INLINE static void within_vectors(Leaf<T>& leaf, Power power) {
    if (!kInverse) transpose_squares<kRadix, kPart>(leaf);
    LSWM_UNROLL
    for (int square = 0; square < kLeafVectors / kRadix; ++square) {
      const auto own_power = [&](int n) LSWM_INLINE { return power(square, n); };
      Points<T> x[kRadix];
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) x[j] = leaf.at[square * kRadix + j];
      kInverse ? join<T>(x, own_power) : split<T>(x, own_power);
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) leaf.at[square * kRadix + j] = x[j];
    }
    if (kInverse) transpose_squares<kRadix, kPart>(leaf);
  }

  template <int kRadix, int kPart>
  LSWM_INLINE static void transpose_squares(Leaf<T>& leaf) {
    LSWM_UNROLL
    for (int first = 0; first < kLeafVectors; first += kRadix) {
      Vector<T> re[kRadix], im[kRadix];
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) re[j] = leaf.at[first + j].re, im[j] = leaf.at[first + j].im;
      transpose_parts<kPart>(re), transpose_parts<kPart>(im);
      LSWM_UNROLL
      for (int j = 0; j < kRadix; ++j) leaf.at[first + j] = {re[j], im[j]};
    }
  }

  int64_t size_;
  const Twiddles<T>* table_;
  const LeafTwiddles<T>* leaves_;
};

}  // namespace lswm::conv
