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

#include <algorithm>
#include <initializer_list>

#include "../../common/complex.h"
#include "elements.h"
#include "twiddles.h"

namespace lswm::conv {

// A pass does this many levels of butterflies, on values that take half of the registers.
constexpr int kPassLevels = kVectorRegisters == 32 ? 3 : 2;
// With 16 registers a leaf spills, but a smaller one would wait on its own results for longer.
constexpr int kLeafLevels = 3, kLeafVectors = 1 << kLeafLevels;

template <class T>
constexpr int kLeafSize = kLeafVectors * kLanes<T>;

template <class T>
using Points = ComplexOf<Vector<T>>;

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
      : size_(size), table_(Twiddles<T>::covering(size)), re_(table_->re()), im_(table_->im()) {}

  int64_t size() const { return size_; }

  // Takes the signals down to each leaf, calls visit(leaf's number), and takes them back up. They
  // go together so that a leaf's twiddles and spectra are fetched once for all of them.
  template <class Visit>
  void for_each_leaf(std::initializer_list<Signal<T>> signals, Visit visit) const {
    const int64_t factor = odd_factor(size_), part = size_ / factor;
    for (const Signal<T>& x : signals) {
      if (x.forward && factor > 1) odd_pass<false>(x, factor);
      if (x.forward && x.real && size_ == kLeafSize<T>) std::memset(x.im, 0, size_ * sizeof(T));
    }
    for (int64_t k = 0; k < factor; ++k) descend(signals, factor + k, k * part, part, visit);
    for (const Signal<T>& x : signals) {
      if (x.inverse && factor > 1) odd_pass<true>(x, factor);
    }
  }

  // The last levels of the forward transform.
  LSWM_INLINE Leaf<T> finish(const Signal<T>& signal, int64_t leaf) const {
    const int64_t node = size_ / kLeafSize<T> + leaf, first = leaf * kLeafSize<T>;
    Leaf<T> x;
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; ++j) {
      x.at[j] = {load(signal.re + first + j * kLanes<T>), load(signal.im + first + j * kLanes<T>)};
    }
    levels_across_vectors<false, false>(x.at, node_twiddles<kLeafLevels>(node));
    levels_across_lanes<false>(x, node);
    return x;
  }

  // Undoes `finish`. The whole inverse leaves the values multiplied by the transform's size.
  LSWM_INLINE void start_inverse(Leaf<T> x, const Signal<T>& signal, int64_t leaf) const {
    int64_t node = size_ / kLeafSize<T> + leaf;
    // Hides that these are `finish`'s twiddles, which are cheaper to load again than to spill.
    asm("" : "+r"(node));
    levels_across_lanes<true>(x, node);
    levels_across_vectors<true, false>(x.at, node_twiddles<kLeafLevels>(node));
    T *const re = signal.re + leaf * kLeafSize<T>, *const im = signal.im + leaf * kLeafSize<T>;
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; ++j) {
      store(re + j * kLanes<T>, x.at[j].re);
      store(im + j * kLanes<T>, x.at[j].im);
    }
  }

 private:
  // The twiddles of a few levels from a node down, numbered as if that node were node 1.
  template <int kLevels>
  struct NodeTwiddles {
    Points<T> at[1 << kLevels];
  };

  template <int kLevels>
  LSWM_INLINE NodeTwiddles<kLevels> node_twiddles(int64_t node) const {
    NodeTwiddles<kLevels> twiddles;
    LSWM_UNROLL
    for (int index = 1; index < 1 << kLevels; ++index) {
      const int level = 31 - __builtin_clz(index);
      const int64_t descendant = ((node - 1) << level) + index;
      twiddles.at[index] = {broadcast(re_[descendant]), broadcast(im_[descendant])};
    }
    return twiddles;
  }

  template <class Visit>
  void descend(std::initializer_list<Signal<T>> signals, int64_t node, int64_t first, int64_t size,
               Visit& visit) const {
    const int levels_left = __builtin_ctzll(size / kLeafSize<T>);
    if (levels_left == 0) return visit(first / kLeafSize<T>);
    // A pass of one level would do too little arithmetic for its stores.
    const int levels = std::min(levels_left, levels_left == 4 ? 2 : kPassLevels);
    const int64_t part = size >> levels;
    for (const Signal<T>& x : signals) {
      if (x.forward) {
        pass<false>(x.re + first, x.im + first, x.real && node == 1, node, part, levels);
      }
    }
    for (int k = 0; k < 1 << levels; ++k) {
      descend(signals, (node << levels) + k, first + k * part, part, visit);
    }
    for (const Signal<T>& x : signals) {
      if (x.inverse) {
        pass<true>(x.re + first, x.im + first, x.real && node == 1, node, part, levels);
      }
    }
  }

  template <bool kInverse, int kLevels = kPassLevels>
  void pass(T* re, T* im, bool real, int64_t node, int64_t part, int levels) const {
    if constexpr (kLevels > 1) {
      if (levels < kLevels) return pass<kInverse, kLevels - 1>(re, im, real, node, part, levels);
    }
    const NodeTwiddles<kLevels> twiddles = node_twiddles<kLevels>(node);
    if (real) {
      sweep<1 << kLevels, kInverse, true>(re, im, part, [&](auto& x) LSWM_INLINE {
        levels_across_vectors<kInverse, true>(x, twiddles);
      });
    } else {
      sweep<1 << kLevels, kInverse, false>(re, im, part, [&](auto& x) LSWM_INLINE {
        levels_across_vectors<kInverse, false>(x, twiddles);
      });
    }
  }

  // Splits X^M − i into its 3 or 5 starting nodes, or joins them.
  template <bool kInverse>
  void odd_pass(const Signal<T>& x, int64_t factor) const {
    if (factor == 3) {
      return x.real ? odd_pass<kInverse, true, 3>(x) : odd_pass<kInverse, false, 3>(x);
    }
    x.real ? odd_pass<kInverse, true, 5>(x) : odd_pass<kInverse, false, 5>(x);
  }

  template <bool kInverse, bool kReal, int kFactor>
  void odd_pass(const Signal<T>& signal) const {
    const Twiddles<T>& table = *table_;
    sweep<kFactor, kInverse, kReal>(
        signal.re, signal.im, size_ / kFactor, [&](auto& x) LSWM_INLINE {
          Points<T> sums[kFactor];
          LSWM_UNROLL
          for (int out = 0; out < kFactor; ++out) {
            LSWM_UNROLL
            for (int in = 0; in < kFactor; ++in) {
              const int k = kInverse ? in : out, n = kInverse ? out : in;
              const Points<T> power = {broadcast(table.powers_re[k][n]),
                                       broadcast(table.powers_im[k][n])};
              const Points<T> term = n == 0     ? x[in]
                                     : kInverse ? times_conjugate(x[in], power)
                                     : kReal    ? power * x[in].re
                                                : power * x[in];
              sums[out] = in ? sums[out] + term : term;
            }
          }
          LSWM_UNROLL
          for (int j = 0; j < kFactor; ++j) x[j] = sums[j];
        });
  }

  // Calls mix(x) on each set of kCount vectors that lie `part` apart.
  template <int kCount, bool kInverse, bool kReal, class Mix>
  LSWM_INLINE static void sweep(T* re, T* im, int64_t part, Mix mix) {
    for (const T* const end = re + part; re < end; re += kLanes<T>, im += kLanes<T>) {
      Points<T> x[kCount];
      LSWM_UNROLL
      for (int j = 0; j < kCount; ++j) {
        x[j] = {load(re + j * part), kReal && !kInverse ? Vector<T>{} : load(im + j * part)};
      }
      mix(x);
      LSWM_UNROLL
      for (int j = 0; j < kCount; ++j) {
        store(re + j * part, x[j].re);
        if (!(kReal && kInverse)) store(im + j * part, x[j].im);
      }
    }
  }

  template <bool kInverse, bool kReal, int kLevels>
  LSWM_INLINE static void levels_across_vectors(Points<T> (&x)[1 << kLevels],
                                                const NodeTwiddles<kLevels>& twiddles) {
    LSWM_UNROLL
    for (int step = 0; step < kLevels; ++step) {
      const int level = kInverse ? kLevels - 1 - step : step, span = 1 << (kLevels - 1 - level);
      LSWM_UNROLL
      for (int j = 0; j < 1 << kLevels; ++j) {
        if (j & span) continue;
        const Points<T> twiddle = twiddles.at[(1 << level) + (j >> (kLevels - level))];
        if (kInverse) {
          inverse_butterfly(x[j], x[j + span], twiddle);
        } else if (kReal && level == 0) {
          real_butterfly(x[j], x[j + span], twiddle);
        } else {
          butterfly(x[j], x[j + span], twiddle);
        }
      }
    }
  }

  // The levels whose butterflies join lanes of one vector. Zipping two vectors puts the partners in
  // the same lane of each. After s zips the low s bits of a lane's number select its node, so the
  // twiddles are 2^s neighbours in the table, repeated.
  template <bool kInverse, int kZips = 1>
  LSWM_INLINE void levels_across_lanes(Leaf<T>& x, int64_t node) const {
    constexpr bool kLast = 1 << kZips == kLanes<T>;
    if constexpr (kInverse && !kLast) levels_across_lanes<true, kZips + 1>(x, node);
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; j += 2) {
      Points<T>&a = x.at[j], &b = x.at[j + 1];
      const int64_t first = (node * kLeafVectors + j) << (kZips - 1);
      const Points<T> twiddle = {repeated<1 << kZips>(re_ + first),
                                 repeated<1 << kZips>(im_ + first)};
      if (kInverse) {
        inverse_butterfly(a, b, twiddle);
        unzip(a.re, b.re), unzip(a.im, b.im);
      } else {
        zip(a.re, b.re), zip(a.im, b.im);
        butterfly(a, b, twiddle);
      }
    }
    if constexpr (!kInverse && !kLast) levels_across_lanes<false, kZips + 1>(x, node);
  }

  int64_t size_;
  std::shared_ptr<const Twiddles<T>> table_;
  const T *re_, *im_;
};

}  // namespace lswm::conv
