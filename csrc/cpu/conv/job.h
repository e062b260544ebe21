// One direction of one call, as tasks for the threads.
//
// A task is a filter and a part of the items that use it, so a filter is transformed once for all
// of its samples and channels. Each task adds its taps' gradient into a row of its own, and those
// rows are summed in order: there are no atomics.
#pragma once

#include <numeric>
#include <utility>

#include "../threads.h"
#include "direct.h"
#include "items.h"
#include "spectral.h"

namespace lswm::conv {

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
      : arguments_(arguments),
        call_(arguments.call),
        in_(arguments.call.operands),
        out_(arguments.gradients),
        plan_(plan),
        sharers_(call_.channels / call_.filters),
        parts_(count_parts()),
        used_(plan.used_reach()),
        partial_taps_(arguments.needs_df() && parts_ > 1 ? call_.filters * parts_ * used_.taps()
                                                         : 0),
        channel_sums_(arguments.direction == Direction::kBackward ? parts_ * call_.channels : 0) {}

  void run(Threads threads) {
    threads.share_long(call_.filters * parts_, [&](Range tasks) { run(tasks, threads.alone()); });
    if (!partial_taps_.empty()) {
      threads.share(call_.filters, [&](Range filters) { sum_taps(filters); });
    }
    if (out_.skip.data) sum_channels(&ChannelSums::skip, out_.skip);
    if (out_.bias.data) sum_channels(&ChannelSums::bias, out_.bias);
  }

 private:
  // Rounding errors pile up in a long running sum, so the taps' gradient is summed in three tiers:
  // items in a form, then those sums in the task's row, then that row in double.
  static constexpr int64_t kItemsInASum = 32, kItemsInARow = 32 * kItemsInASum;

  // Short windows are fetched about this many positions ahead, or they would not arrive in time.
  static constexpr int64_t kFetchedAhead = 768;

  // Enough to divide a few filters evenly among the threads.
  int64_t count_parts() const {
    const int64_t items = plan_.windows * sharers_, threads = call_.threads;
    if (call_.filters >= 8 * threads) return 1;
    return std::min(items, threads / std::gcd(threads, call_.filters));
  }

  Range items_of_part(const Bucket& bucket, int64_t turn) const {
    const int64_t windows = bucket.windows.size();
    if (parts_ == 1) return {0, windows * sharers_};
    Range items = Range{0, windows * sharers_}.piece(turn % parts_, parts_);
    for (int64_t* edge : {&items.begin, &items.end}) {  // `Items` then takes whole documents
      while (arguments_.needs_slope() && !bucket.windows[*edge % windows].begins_document())
        ++*edge;
    }
    return items;
  }

  void run(Range tasks, Threads threads) {
    Direct<T> direct;
    Spectral<T> spectral(plan_, arguments_.direction, arguments_.needs_slope());
    Items<Element> worker(arguments_);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t filter = task / parts_, part = task % parts_;
      if (part == 0) clear_tap_gradients(filter);
      int64_t turn = part;  // the buckets take turns at giving a part their odd items
      for (const Bucket& bucket : plan_.buckets) {
        const Range items = items_of_part(bucket, turn++);
        if (items.size() == 0) continue;
        if (bucket.size == Bucket::kDirect) {
          run(worker, direct, bucket, filter, part, items, threads);
        } else {
          run(worker, spectral, bucket, filter, part, items, threads);
        }
      }
    }
  }

  template <class Form>
  void run(Items<Element>& worker, Form& form, const Bucket& bucket, int64_t filter, int64_t part,
           Range items, Threads& threads) {
    form.select(bucket);
    if (arguments_.needs_f()) form.load_filter(filter_row<const T>(in_, filter));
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
    for (int ahead = std::clamp<int64_t>(kFetchedAhead / first->own.size(), 1, 4); ahead > 0;
         --ahead)
      advance(fetched);
    for (int64_t done = 1; done <= items.size(); ++done, advance(item), advance(fetched)) {
      Upcoming upcoming = worker.rows_of(fetched);
      if (arguments_.direction == Direction::kForward) {
        worker.forward(form, item, upcoming);
      } else {
        worker.backward(form, item, channel_sums_[part * call_.channels + item.channel], upcoming);
      }
      if (arguments_.needs_df() && (done % kItemsInASum == 0 || done == items.size())) {
        form.add_tap_gradients(df, used);
        if (done % kItemsInARow == 0) totals.take(df);
      }
      threads.report_work(32 * item.window->own.size());
    }
    totals.add_to(df);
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

  void sum_channels(double ChannelSums::* member, const ConvScalars& to) const {
    const int64_t channels_each = call_.channels / to.size;
    for (int64_t index = 0; index < to.size; ++index) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        const ChannelSums* const sums =
            &channel_sums_[part * call_.channels + index * channels_each];
        for (int64_t j = 0; j < channels_each; ++j) sum += sums[j].*member;
      }
      static_cast<T*>(to.data)[index * to.stride] = sum;
    }
  }

  const Arguments& arguments_;
  const ConvCall& call_;
  const ConvOperands& in_;
  const ConvOperands& out_;
  const Plan& plan_;
  const int64_t sharers_;  // channels that use each filter
  const int64_t parts_;
  const Reach used_;
  std::vector<T> partial_taps_;            // [filters, parts, used taps], unless there is one part
  std::vector<ChannelSums> channel_sums_;  // [parts, channels]
};

}  // namespace lswm::conv
