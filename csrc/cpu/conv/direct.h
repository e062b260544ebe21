// The convolution as a sum of products, for a few taps or a short document. See forms.h.
#pragma once

#include "forms.h"

namespace lswm::conv {

template <class T>
class Direct {
 public:
  void select(const Bucket& bucket) { reach_ = bucket.reach; }

  void load_filter(Filter<const T> filter) {
    for (int64_t j = 0; j <= reach_.behind; ++j) taps_[kMargin + j] = filter.kernel[j];
    for (int64_t j = 0; j < reach_.ahead; ++j) taps_[kMargin - 1 - j] = filter.reverse_kernel[j];
    first_tap_ = filter.kernel[0];
  }

  // The margins are whole vectors, so the window's own positions are aligned.
  Frame<T> frame(Operand operand, const Window& window, Direction) {
    const int64_t margin = whole_vectors(reach_.longer()), begin = window.own.begin;
    const Range positions = {begin - margin, begin + whole_vectors(window.own.size()) + margin};
    return {inputs_[operand] + kMargin - margin, nullptr, positions.size(), positions};
  }

  void apply(const Step<T>& step, Upcoming& upcoming) {
    const Reach reach = reach_.within(step.window.document.size());
    const int64_t count = step.window.own.size();
    const T *const z = inputs_[kZ] + kMargin, *const g = inputs_[kG] + kMargin;
    taps_[kMargin] = first_tap_ + step.skip;
    upcoming.divide_into((step.output + step.dz) * (count / (kBlock * kLanes<T>)) + 1);
    upcoming.request_share();
    if (step.output) filter<-1>(results_[kZ], z, count, reach, upcoming);
    if (step.dz) filter<1>(results_[kG], g, count, reach, upcoming);
    if (step.df) correlate(z, g, count, reach);
  }

  Frame<T> result(Operand operand, const Step<T>& step) {
    return {results_[operand], nullptr, kHop, step.window.own};
  }

  void add_tap_gradients(Filter<T> to, Reach used) {
    for (int64_t delay = -used.ahead; delay <= used.behind; ++delay) {
      const T sum = total<T>(std::exchange(sums_[kMargin + delay], Vector<T>{}));
      if (delay >= 0 && to.kernel) to.kernel[delay] += sum;
      if (delay < 0 && to.reverse_kernel) to.reverse_kernel[-1 - delay] += sum;
    }
  }

 private:
  static constexpr int64_t whole_vectors(int64_t count) {
    return (count + kLanes<T> - 1) & -kLanes<T>;
  }

  static constexpr int kBlock = 8;  // vectors of results that share each tap
  static constexpr int64_t kHop = Plan::kDirectHop;
  static constexpr int64_t kMargin =
      ceil_div(std::max(Plan::kDirectTaps, Plan::kDirectLength), kLanes<T>) * kLanes<T>;

  // to[t] = Σ tap[delay]·from[t + kSign·delay]
  template <int kSign, int kVectors = kBlock>
  LSWM_INLINE void filter(T* to, const T* from, int64_t count, Reach reach,
                          Upcoming& upcoming) const {
    constexpr int64_t kStride = kVectors * kLanes<T>;
    for (; count > kStride - kLanes<T>; to += kStride, from += kStride, count -= kStride) {
      Vector<T> sums[kVectors] = {};
      for (int64_t delay = -reach.ahead; delay <= reach.behind; ++delay) {
        LSWM_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          sums[j] += taps_[kMargin + delay] * load(from + j * kLanes<T> + kSign * delay);
        }
      }
      LSWM_UNROLL
      for (int j = 0; j < kVectors; ++j) store(to + j * kLanes<T>, sums[j]);
      if (kVectors == kBlock) upcoming.request_share();
    }
    if constexpr (kVectors > 1) filter<kSign, kVectors / 2>(to, from, count, reach, upcoming);
  }

  // sums_[delay] += Σ z[t]·g[t + delay]
  template <int kVectors = kBlock>
  LSWM_INLINE void correlate(const T* z, const T* g, int64_t count, Reach reach) {
    constexpr int64_t kStride = kVectors * kLanes<T>;
    for (; count > kStride - kLanes<T>; z += kStride, g += kStride, count -= kStride) {
      Vector<T> held[kVectors];
      LSWM_UNROLL
      for (int j = 0; j < kVectors; ++j) held[j] = load(z + j * kLanes<T>);
      for (int64_t delay = -reach.ahead; delay <= reach.behind; ++delay) {
        Vector<T> sum = held[0] * load(g + delay);
        LSWM_UNROLL
        for (int j = 1; j < kVectors; ++j) sum += held[j] * load(g + delay + j * kLanes<T>);
        sums_[kMargin + delay] += sum;
      }
    }
    if constexpr (kVectors > 1) correlate<kVectors / 2>(z, g, count, reach);
  }

  Reach reach_{};
  T first_tap_ = 0;  // without the skip, which may differ between the channels that share a filter
  T taps_[2 * kMargin];  // this and `sums_` are indexed by kMargin + delay
  Vector<T> sums_[2 * kMargin] = {};
  alignas(kCacheLine) T inputs_[2][kMargin + kHop + kMargin + kLanes<T>];
  alignas(kCacheLine) T results_[2][kHop];
};

}  // namespace lswm::conv
