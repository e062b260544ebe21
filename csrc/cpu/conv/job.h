// One direction of one call, as tasks for the threads.
//
// An item is one window of one channel. A task is a filter and a part of the items that use it, so
// a filter is transformed once for all of its samples and channels. Each task adds its taps'
// gradient into a row of its own, and those rows are summed in order: there are no atomics.
#pragma once

#include <numeric>

#include "../threads.h"
#include "direct.h"
#include "spectral.h"

namespace lswm::conv {

// A forward call uses `call` and `y`. A backward call has dy in `y`.
struct Arguments {
  Direction direction;
  ConvCall call;
  ConvRows y;
  ConvOperands gradients;
};

// Sums rows of the taps' gradient in double. It has no memory until it takes a row.
template <class T>
class TapTotals {
 public:
  explicit TapTotals(Reach reach) : reach_(reach) {}

  // Leaves zeros in the row.
  void take(Filter<T> row) {
    totals_.resize(reach_.taps());
    for_each_tap(row, [](T& tap, double& total) { total += std::exchange(tap, 0); });
  }

  // Starts again from zero.
  void add_to(Filter<T> row) {
    if (totals_.empty()) return;
    for_each_tap(row, [](T& tap, double& total) { tap += total; });
    totals_.clear();
  }

 private:
  template <class Body>
  void for_each_tap(Filter<T> row, Body body) {
    double *const causal = totals_.data(), *const reverse = causal + reach_.behind + 1;
    for (int64_t j = 0; row.kernel && j <= reach_.behind; ++j) body(row.kernel[j], causal[j]);
    for (int64_t j = 0; row.reverse_kernel && j < reach_.ahead; ++j) {
      body(row.reverse_kernel[j], reverse[j]);
    }
  }

  const Reach reach_;
  std::vector<double> totals_;
};

template <class Element>
class Job {
  using T = Arithmetic<Element>;

 public:
  // Every row has a position stride of 1.
  Job(const Arguments& arguments, const Plan& plan)
      : call_(arguments.call),
        in_(arguments.call.operands),
        y_(arguments.y),
        out_(arguments.gradients),
        direction_(arguments.direction),
        plan_(plan),
        sharers_(call_.channels / call_.filters),
        parts_(count_parts()),
        used_(plan.used_reach()),
        partial_taps_(needs_df() && parts_ > 1 ? call_.filters * parts_ * used_.taps() : 0),
        partial_skips_(out_.skip.data ? parts_ * call_.channels : 0) {}

  void run(Threads threads) {
    threads.share_long(call_.filters * parts_, [&](Range tasks) { run(tasks, threads.alone()); });
    if (!partial_taps_.empty()) {
      threads.share(call_.filters, [&](Range filters) { sum_taps(filters); });
    }
    if (out_.skip.data) sum_skips();
  }

 private:
  // Rounding errors pile up in a long running sum, so the taps' gradient is summed in three tiers:
  // items in a form, then those sums in the task's row, then that row in double.
  static constexpr int64_t kItemsInASum = 32, kItemsInARow = 32 * kItemsInASum;

  // Shorter windows are fetched several items ahead, or they would not arrive in time.
  static constexpr int64_t kShortWindow = 128;

  struct Item {
    int64_t channel;
    const Window* window;
  };

  bool needs_output() const { return out_.post_gate.data; }
  bool needs_dz() const { return out_.u.data || out_.pre_gate.data; }
  bool needs_df() const { return out_.kernel.data || out_.reverse_kernel.data; }

  // Enough to divide a few filters evenly among the threads.
  int64_t count_parts() const {
    const int64_t items = plan_.windows * sharers_, threads = call_.threads;
    if (call_.filters >= 8 * threads) return 1;
    return std::min(items, threads / std::gcd(threads, call_.filters));
  }

  void run(Range tasks, Threads threads) {
    Direct<T> direct;
    Spectral<T> spectral(plan_, direction_);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t filter = task / parts_, part = task % parts_;
      if (part == 0) clear_tap_gradients(filter);
      int64_t turn = part;  // the buckets take turns at giving a part their odd items
      for (const Bucket& bucket : plan_.buckets) {
        const int64_t count = bucket.windows.size() * sharers_;
        const Range items =
            parts_ == 1 ? Range{0, count} : Range{0, count}.piece(turn++ % parts_, parts_);
        if (items.size() == 0) continue;
        if (bucket.size == Bucket::kDirect) {
          run(direct, bucket, filter, part, items, threads);
        } else {
          run(spectral, bucket, filter, part, items, threads);
        }
      }
    }
  }

  template <class Form>
  void run(Form& form, const Bucket& bucket, int64_t filter, int64_t part, Range items,
           Threads& threads) {
    form.select(bucket);
    if (direction_ == Direction::kForward || needs_output() || needs_dz()) {
      form.load_filter(filter_row<const T>(in_, filter));
    }
    const int64_t count = bucket.windows.size();
    const Window* const first = bucket.windows.data();
    Item item = {filter * sharers_ + items.begin / count, first + items.begin % count};
    const auto advance = [&](Item& each) {
      if (++each.window == first + count) each = {each.channel + 1, first};
    };
    const Filter<T> df = task_gradients(filter, part);
    const Reach used = bucket.reach.within(bucket.longest_document);
    TapTotals<T> totals(used);
    Item fetched = item;
    for (int ahead = first->own.size() < kShortWindow ? 4 : 1; ahead > 0; --ahead) advance(fetched);
    for (int64_t done = 1; done <= items.size(); ++done, advance(item), advance(fetched)) {
      Upcoming upcoming = rows_of(fetched);
      if (direction_ == Direction::kForward) {
        convolve(form, item, gated(y_, in_.post_gate, item), upcoming);
      } else {
        differentiate(form, item, part, upcoming);
      }
      if (needs_df() && (done % kItemsInASum == 0 || done == items.size())) {
        form.add_tap_gradients(df, used);
        if (done % kItemsInARow == 0) totals.take(df);
      }
      threads.report_work(32 * item.window->own.size());
    }
    totals.add_to(df);
  }

  // Writes f ∗ z to `to`.
  template <class Form>
  void convolve(Form& form, Item item, Gated<Element> to, Upcoming& upcoming) const {
    const Window& window = *item.window;
    const Frame<T> z = form.frame(kZ, window, Direction::kForward);
    fill(z, gated(in_.u, in_.pre_gate, item), window.document, call_.circular);
    const Step<T> step = {window, z, {}, skip(item), true, false, false};
    form.apply(step, upcoming);
    write(to, form.result(kZ, step), window.own);
  }

  template <class Form>
  void differentiate(Form& form, Item item, int64_t part, Upcoming& upcoming) {
    const Window& window = *item.window;
    // f ∗ z reads around a sliding window, while df must count each position of z once.
    const bool output = needs_output() && !window.slides;
    if (needs_output() && window.slides) {
      convolve(form, item, gated(out_.post_gate, y_, item), upcoming);
    }

    const Frame<T> z = form.frame(kZ, window, direction_), g = form.frame(kG, window, direction_);
    const bool needs_both = needs_df() || out_.skip.data;
    if (needs_both || output) fill(z, gated(in_.u, in_.pre_gate, item), window.own, false);
    if (needs_both || needs_dz()) {
      fill(g, gated(y_, in_.post_gate, item), window.document, call_.circular);
    }
    if (out_.skip.data) {
      partial_skips_[part * call_.channels + item.channel] += dot(z, g, window.own);
    }
    if (!output && !needs_dz() && !needs_df()) return;

    const Step<T> step = {window, z, g, skip(item), output, needs_dz(), needs_df()};
    form.apply(step, upcoming);
    if (output) write(gated(out_.post_gate, y_, item), form.result(kZ, step), window.own);
    const Frame<T> dz = form.result(kG, step);
    if (out_.u.data) write(gated(out_.u, in_.pre_gate, item), dz, window.own);
    if (out_.pre_gate.data) write(gated(out_.pre_gate, in_.u, item), dz, window.own);
  }

  Upcoming rows_of(Item item) const {
    Upcoming upcoming;
    if (item.channel >= call_.channels) return upcoming;
    for (const ConvRows* rows :
         {&in_.u, &in_.pre_gate, &in_.post_gate, &y_, &out_.u, &out_.pre_gate, &out_.post_gate}) {
      upcoming.add(row(*rows, item), item.window->own);
    }
    return upcoming;
  }

  static Element* row(const ConvRows& rows, Item item) {
    const int64_t offset =
        item.window->sample * rows.sample_stride + item.channel * rows.channel_stride;
    return rows.data ? static_cast<Element*>(rows.data) + offset : nullptr;
  }

  static Gated<Element> gated(const ConvRows& rows, const ConvRows& gate, Item item) {
    return {row(rows, item), row(gate, item)};
  }

  T skip(Item item) const {
    if (!in_.skip.data) return 0;
    const int64_t index = in_.skip.size == call_.channels ? item.channel : item.channel / sharers_;
    return static_cast<const T*>(in_.skip.data)[index * in_.skip.stride];
  }

  template <class Tap>
  static Filter<Tap> filter_row(const ConvOperands& operands, int64_t filter) {
    const auto row = [&](const ConvTaps& taps) {
      return taps.data ? static_cast<Tap*>(taps.data) + filter * taps.stride : nullptr;
    };
    return {row(operands.kernel), row(operands.reverse_kernel)};
  }

  Filter<T> task_gradients(int64_t filter, int64_t part) {
    if (partial_taps_.empty()) return filter_row<T>(out_, filter);
    T* const row = &partial_taps_[(filter * parts_ + part) * used_.taps()];
    return {row, row + used_.behind + 1};
  }

  void clear_tap_gradients(int64_t filter) const {
    const Filter<T> df = filter_row<T>(out_, filter);
    if (df.kernel) std::fill_n(df.kernel, in_.kernel.length, 0);
    if (df.reverse_kernel) std::fill_n(df.reverse_kernel, in_.reverse_kernel.length, 0);
  }

  void sum_taps(Range filters) {
    TapTotals<T> totals(used_);
    for (int64_t filter = filters.begin; filter < filters.end; ++filter) {
      for (int64_t part = 0; part < parts_; ++part) totals.take(task_gradients(filter, part));
      totals.add_to(filter_row<T>(out_, filter));
    }
  }

  void sum_skips() const {
    const int64_t channels_each = call_.channels / out_.skip.size;
    for (int64_t index = 0; index < out_.skip.size; ++index) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        const double* const first = &partial_skips_[part * call_.channels + index * channels_each];
        sum = std::accumulate(first, first + channels_each, sum);
      }
      static_cast<T*>(out_.skip.data)[index * out_.skip.stride] = sum;
    }
  }

  const ConvCall& call_;
  const ConvOperands& in_;
  const ConvRows& y_;
  const ConvOperands& out_;
  const Direction direction_;
  const Plan& plan_;
  const int64_t sharers_;  // channels that use each filter
  const int64_t parts_;
  const Reach used_;
  std::vector<T> partial_taps_;        // [filters, parts, used taps], unless there is one part
  std::vector<double> partial_skips_;  // [parts, channels]
};

}  // namespace lswm::conv
