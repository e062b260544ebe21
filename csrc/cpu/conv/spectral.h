// The convolution as a product of spectra. See forms.h.
//
// The filter is a row of 2M values. It starts with the kernel, and ends with the reverse kernel,
// backwards and negated, because X^−j = −X^(2M − j) modulo X^2M + 1.
#pragma once

#include <optional>

#include "../float_mode.h"
#include "fft.h"
#include "forms.h"

namespace lswm::conv {

template <class T>
class Spectral {
 public:
  Spectral(const Plan& plan, Direction direction, bool keeps_z) {
    int64_t largest = 0;
    for (const Bucket& bucket : plan.buckets) {
      if (bucket.size == Bucket::kDirect) continue;
      transforms_.emplace_back(bucket.size);
      largest = std::max(largest, bucket.size);
    }
    const Part last = direction == Direction::kForward ? kSpectrum : keeps_z ? kKeptZ : kSum;
    if (largest) scratch_.emplace((last + 1) * (2 * largest + 4 * kGap));
  }

  // Each bucket lays the scratch out anew, so that a small transform stays compact.
  void select(const Bucket& bucket) {
    size_ = bucket.size, reach_ = bucket.reach;
    fft_ = &*std::find_if(transforms_.begin(), transforms_.end(),
                          [&](const Fft<T>& fft) { return fft.size() == size_; });
    has_sum_ = false;
  }

  // The spectrum carries the 1 / M that the inverse transform leaves out.
  void load_filter(Filter<const T> filter) {
    const Frame<T> row = filter_frame();
    fill(row, Gated<const T>{filter.kernel, nullptr}, {0, reach_.behind + 1}, false);
    for (int64_t j = 0; j < reach_.ahead; ++j) {
      row.second_half[size_ - 1 - j] = -filter.reverse_kernel[j];
    }
    filter_may_flush_ = may_flush(row);
    const Flushing flushing(filter_may_flush_);
    const Signal<T> f = signal(row, true, false);
    const Vector<T> scale = broadcast(T{1} / size_);
    fft_->for_each_leaf({f}, [&](int64_t leaf) {
      const Leaf<T> x = fft_->finish(f, leaf);
      Leaf<T>& kept = leaves(kSpectrum)[leaf];
      LSWM_UNROLL
      for (int j = 0; j < kLeafVectors; ++j) kept.at[j] = x.at[j] * scale;
    });
  }

  // A correlation reads in the opposite direction to a convolution.
  Frame<T> frame(Operand operand, const Window& window, Direction direction) const {
    const int64_t lead = direction == Direction::kForward ? reach_.behind : reach_.ahead;
    const int64_t begin = window.own.begin - (window.slides ? lead : 0);
    const bool real = !window.slides && window.own.size() <= size_;
    return frame(operand == kZ ? kZRow : kGRow, {begin, begin + (real ? size_ : 2 * size_)});
  }

  void apply(const Step<T>& step, Upcoming& upcoming) {
    const Signal<T> z = signal(step.z, step.output || (step.df && !step.z_is_kept), step.output);
    const Signal<T> g = signal(step.g, step.dz || step.df, step.dz);
    if (!step.z_is_kept) z_may_flush_ = !z.forward || may_flush(step.z);
    const Flushing flushing((filter_may_flush_ || !(z.inverse || g.inverse)) && z_may_flush_ &&
                            (!g.forward || may_flush(step.g)));
    const Vector<T> skip = broadcast(step.skip / size_);  // its spectrum is constant
    const bool has_sum = has_sum_;
    upcoming.divide_into((z.forward + g.forward + z.inverse + g.inverse) * size_ / kLeafSize<T>);
    fft_->for_each_leaf({z, g}, [&](int64_t leaf) {
      const Points<T>* const f = leaves(kSpectrum)[leaf].at;
      Leaf<T>& z_leaf = step.keeps_z || step.z_is_kept ? leaves(kKeptZ)[leaf] : z_leaf_;
      if (z.forward) {
        upcoming.request_share();
        Leaf<T> x = fft_->finish(z, leaf);
        if (step.df || step.keeps_z) copy(z_leaf, x);
        if (z.inverse) {
          LSWM_UNROLL
          for (int j = 0; j < kLeafVectors; ++j) {
            x.at[j] = x.at[j] * Points<T>{f[j].re + skip, f[j].im};
          }
          upcoming.request_share();
          fft_->start_inverse(x, z, leaf);
        }
      }
      if (g.forward) {
        upcoming.request_share();
        Leaf<T> x = fft_->finish(g, leaf);
        if (step.df) correlate(leaves(kSum)[leaf], has_sum, z_leaf, x);
        if (g.inverse) {
          LSWM_UNROLL
          for (int j = 0; j < kLeafVectors; ++j) {
            x.at[j] = turned_back(x.at[j], {f[j].re + skip, f[j].im});
          }
          upcoming.request_share();
          fft_->start_inverse(x, g, leaf);
        }
      }
    });
    has_sum_ |= step.df;
  }

  Frame<T> result(Operand operand, const Step<T>& step) const {
    return operand == kZ ? step.z : step.g;
  }

  void add_tap_gradients(Filter<T> to, Reach used) {
    const Frame<T> row = filter_frame();
    const Signal<T> df = signal(row, false, true);
    const Vector<T> scale = broadcast(T{1} / size_);  // before the inverse, which could overflow
    fft_->for_each_leaf({df}, [&](int64_t leaf) {
      Leaf<T> x;
      LSWM_UNROLL
      for (int j = 0; j < kLeafVectors; ++j) x.at[j] = leaves(kSum)[leaf].at[j] * scale;
      fft_->start_inverse(x, df, leaf);
    });
    has_sum_ = false;
    if (to.kernel) {
      in_vectors<T>(used.behind + 1, [&](int64_t j, int64_t lanes) LSWM_INLINE {
        store(to.kernel + j, load(to.kernel + j, lanes) + load(row.first_half + j), lanes);
      });
    }
    for (int64_t j = 0; to.reverse_kernel && j < used.ahead; ++j) {
      to.reverse_kernel[j] -= row.second_half[size_ - 1 - j];
    }
  }

 private:
  // The scratch's parts, each of 2M values. The forward pass has only the first two.
  enum Part { kZRow, kSpectrum, kGRow, kSum, kKeptZ };

  // Halves that lay a power of two apart would compete for the same sets of the cache.
  static constexpr int64_t kGap = 5 * kCacheLine / sizeof(T);

  // Each level of a transform doubles the denormals that a decaying row leaves, and x86 computes
  // those slowly. Flushing them is harmless when both factors of a product have values this large.
  static constexpr T kFarAboveDenormals = 0x1p-32;
  // A smaller transform has too few levels to repay the change of mode.
  static constexpr int64_t kSmallestFlushed = 1024;

  bool may_flush(const Frame<T>& frame) const {
    return size_ >= kSmallestFlushed && reaches(frame, kFarAboveDenormals);
  }

  T* part(Part index) const { return scratch_->data() + index * (2 * size_ + 4 * kGap); }
  Leaf<T>* leaves(Part index) const { return reinterpret_cast<Leaf<T>*>(part(index)); }

  Frame<T> frame(Part index, Range positions) const {
    return {part(index), part(index) + size_ + kGap, size_, positions};
  }

  Frame<T> filter_frame() const { return frame(kZRow, {0, reach_.ahead ? 2 * size_ : size_}); }

  static Signal<T> signal(const Frame<T>& frame, bool forward, bool inverse) {
    return {frame.first_half, frame.second_half, !frame.has_second_half(), forward, inverse};
  }

  // An assignment would copy through memory, in narrow pieces.
  LSWM_INLINE static void copy(Leaf<T>& to, const Leaf<T>& from) {
    LSWM_UNROLL
    for (int j = 0; j < kLeafVectors; ++j) to.at[j].re = from.at[j].re, to.at[j].im = from.at[j].im;
  }

  LSWM_INLINE static void correlate(Leaf<T>& sum, bool adds, const Leaf<T>& z, const Leaf<T>& g) {
    if (adds) {
      LSWM_UNROLL
      for (int j = 0; j < kLeafVectors; ++j) {
        sum.at[j] = {sum.at[j].re + g.at[j].re * z.at[j].re + g.at[j].im * z.at[j].im,
                     sum.at[j].im + g.at[j].im * z.at[j].re - g.at[j].re * z.at[j].im};
      }
    } else {
      LSWM_UNROLL
      for (int j = 0; j < kLeafVectors; ++j) sum.at[j] = turned_back(g.at[j], z.at[j]);
    }
  }

  std::vector<Fft<T>> transforms_;
  std::optional<Buffer<T>> scratch_;
  const Fft<T>* fft_ = nullptr;
  int64_t size_ = 0;
  Reach reach_{};
  bool has_sum_ = false, filter_may_flush_ = false, z_may_flush_ = false;
  Leaf<T> z_leaf_{};  // waits here while the same leaf of g is transformed
};

}  // namespace lswm::conv
