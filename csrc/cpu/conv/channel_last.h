// A few taps on channel-last input, as a sum of products with one channel in each lane.
//
// A thread takes its tiles across the channels and then along the rows, so channel-last tensors go
// by nearly in the order in which they lie. Each part of the tiles has its own sums for the taps'
// gradient, and those are added in order.
#pragma once

#include <memory>
#include <utility>

#include "../threads.h"
#include "arguments.h"
#include "epilogue.h"
#include "tiles.h"

namespace lswm::conv {

// One thread's scratch and arithmetic.
template <class Element>
class TileWorker {
  using T = Arithmetic<Element>;
  using V = Vector<T>;

 public:
  static constexpr int64_t kHop = 128;  // keeps the scratch in L1

  // Each holds the tile's channels for every delay from −ahead to behind, and then for the bias.
  struct Slots {
    const V* taps;
    double* sums;
  };

  TileWorker(const Arguments& arguments, Reach reach)
      : arguments_(arguments),
        in_(arguments.call.operands),
        out_(arguments.gradients),
        all_(reach) {}

  void run(const Tile& tile, const Tile& next, Slots slots) {
    tile_ = tile, reach_ = all_.within(tile.document.size());
    taps_ = slots.taps + all_.ahead, upcoming_ = {};
    for (const ConvRows* rows : arguments_.all_rows()) upcoming_.add(*rows, next);
    if (arguments_.direction == Direction::kBackward) return backward(slots.sums);
    upcoming_.divide_into(ceil_div(tile.own.size(), kBlock));
    find_output(tile.own, false);
    write(arguments_.y, in_.post_gate, results_);
  }

 private:
  static constexpr int kBlock = 8;  // positions that share each tap
  // g reaches around the tile, and z around that. Blocks and squares run over their ends.
  static constexpr int64_t kBefore = 2 * Plan::kDirectTaps, kAfter = kBefore + kBlock + kLanes<T>;
  using Scratch = V[kBefore + kHop + kAfter];

  void backward(double* sums) {
    const Range own = tile_.own, around = {own.begin - reach_.ahead, own.end + reach_.behind};
    const bool slopes = arguments_.needs_slope(), output = slopes || arguments_.needs_output();
    const bool correlates = arguments_.needs_df() || out_.skip.data;
    upcoming_.divide_into(std::max(1, output + arguments_.needs_dz()) *
                          ceil_div(own.size(), kBlock));

    if (arguments_.needs_g()) read(g_, arguments_.y, in_.post_gate, around);
    if (output) {
      find_output(!slopes                    ? own
                  : arguments_.call.circular ? around
                                             : around.within(tile_.document),
                  slopes);
    } else if (correlates) {
      read(z_, in_.u, in_.pre_gate, own);
    }
    if (arguments_.needs_output()) write(out_.post_gate, arguments_.y, results_);

    const V *const z = at(z_, own.begin), *const g = at(g_, own.begin);
    for (int64_t delay = -reach_.ahead; correlates && delay <= reach_.behind; ++delay) {
      add_up(sums + (all_.ahead + delay) * kLanes<T>,
             [&](int64_t t) LSWM_INLINE { return z[t] * g[t + delay]; });
    }
    if (out_.bias.data)
      add_up(sums + all_.taps() * kLanes<T>, [&](int64_t t) LSWM_INLINE { return g[t]; });

    if (!arguments_.needs_dz()) return;
    for (int64_t t = own.begin; t < own.end; t += kBlock)
      filter<1>(at(results_, t), at(g_, t), V{});
    if (out_.u.data) write(out_.u, in_.pre_gate, results_);
    if (out_.pre_gate.data) write(out_.pre_gate, in_.u, results_);
  }

  // Leaves σ(a) in `results_`. With `slopes`, it also multiplies g by σ′(a).
  void find_output(Range positions, bool slopes) {
    read(z_, in_.u, in_.pre_gate, {positions.begin - reach_.behind, positions.end + reach_.ahead});
    const Epilogue<T> epilogue = {arguments_.call.activation, 0};
    const auto values = [&](Scratch& scratch, int64_t t) {
      return reinterpret_cast<T*>(at(scratch, t));
    };
    for (int64_t t = positions.begin; t < positions.end; t += kBlock) {
      filter<-1>(at(results_, t), at(z_, t), taps_[all_.behind + 1]);
      const int64_t count = std::min<int64_t>(kBlock, positions.end - t) * kLanes<T>;
      if (slopes) {
        epilogue.apply(values(results_, t), values(g_, t), count);
      } else if (epilogue.activation != kConvIdentity) {
        epilogue.apply(values(results_, t), count);
      }
    }
  }

  // to[t] = start + Σ tap[delay]·from[t + kSign·delay], for one block
  template <int kSign>
  LSWM_INLINE void filter(V* to, const V* from, V start) {
    upcoming_.request_share();
    V sums[kBlock];
    LSWM_UNROLL
    for (int j = 0; j < kBlock; ++j) sums[j] = start;
    for (int64_t delay = -reach_.ahead; delay <= reach_.behind; ++delay) {
      LSWM_UNROLL
      for (int j = 0; j < kBlock; ++j) sums[j] += taps_[delay] * from[j + kSign * delay];
    }
    LSWM_UNROLL
    for (int j = 0; j < kBlock; ++j) to[j] = sums[j];
  }

  // Adds Σ term(t) over the tile's own positions to each channel's total.
  template <class Term>
  LSWM_INLINE void add_up(double* totals, Term term) const {
    V chains[kBlock] = {};
    int64_t t = 0;
    for (; t + kBlock <= tile_.own.size(); t += kBlock) {
      LSWM_UNROLL
      for (int j = 0; j < kBlock; ++j) chains[j] += term(t + j);
    }
    for (; t < tile_.own.size(); ++t) chains[0] += term(t);
    LSWM_UNROLL
    for (int j = 1; j < kBlock; ++j) chains[0] += chains[j];
    typedef double Wide
        __attribute__((vector_size(kLanes<T> * sizeof(double)), aligned(sizeof(double))));
    *reinterpret_cast<Wide*>(totals) += __builtin_convertvector(chains[0], Wide);
  }

  void read(Scratch& to, const ConvRows& rows, const ConvRows& gate, Range positions) {
    V* const values = at(to, positions.begin);
    read_tile<Element>(values, rows, tile_, positions, arguments_.call.circular);
    if (!gate.data) return;
    read_tile<Element>(gate_, gate, tile_, positions, arguments_.call.circular);
    for (int64_t t = 0; t < positions.size(); ++t) values[t] *= gate_[t];
  }

  void write(const ConvRows& rows, const ConvRows& gate, Scratch& from) {
    const V* const values = at(from, tile_.own.begin);
    if (gate.data) {
      read_run<Element>(gate_, gate, tile_, tile_.own);
      for (int64_t t = 0; t < tile_.own.size(); ++t) gate_[t] *= values[t];
    }
    write_tile<Element>(rows, gate.data ? gate_ : values, tile_);
  }

  V* at(Scratch& scratch, int64_t position) const {
    return scratch + (kBefore + position - tile_.own.begin);
  }

  const Arguments& arguments_;
  const ConvOperands &in_, &out_;
  const Reach all_;
  Tile tile_{};
  Reach reach_{};            // of the taps that fit the tile's document
  const V* taps_ = nullptr;  // by delay
  UpcomingTile<Element> upcoming_;
  Scratch z_{}, g_{}, results_{}, gate_{};
};

template <class Element>
class ChannelLast {
  using T = Arithmetic<Element>;
  using Worker = TileWorker<Element>;

 public:
  // With fewer channels, most lanes would be idle.
  static bool suits(const Arguments& arguments, const Plan& plan) {
    const ConvRows& u =
        arguments.gradients.u.data ? arguments.gradients.u : arguments.call.operands.u;
    return plan.has_few_taps() && is_channel_last(u) && 2 * arguments.call.channels > kLanes<T>;
  }

  ChannelLast(const Arguments& arguments, const Plan& plan)
      : arguments_(arguments),
        call_(arguments.call),
        reach_{call_.operands.kernel.length - 1, call_.operands.reverse_kernel.length},
        columns_(ceil_div(call_.channels, kLanes<T>)),
        slots_(reach_.taps() + 1),
        taps_(columns_ * slots_),
        sums_(arguments.needs_g() ? call_.threads * taps_.size() * kLanes<T> : 0) {
    for (const Window& window : plan.buckets[0].windows) {
      for (int64_t t = window.own.begin; t < window.own.end; t += Worker::kHop) {
        stretches_.push_back(
            {window.sample, window.document, {t, std::min(t + Worker::kHop, window.own.end)}, {}});
      }
    }
  }

  void run(Threads threads) {
    for_each_operand(call_.operands, [&](const T& value, int64_t channel, int64_t slot) {
      taps_[channel / kLanes<T> * slots_ + slot][channel % kLanes<T>] += value;
    });
    threads.share_long(call_.threads, [&](Range parts) {
      for (int64_t part = parts.begin; part < parts.end; ++part) run(part, threads.alone());
    });
    if (arguments_.needs_g()) write_gradients();
  }

 private:
  void run(int64_t part, Threads threads) {
    const int64_t count = stretches_.size() * columns_;
    const Range tiles = Range{0, count}.piece(part, call_.threads);
    const auto worker = std::make_unique<Worker>(arguments_, reach_);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const int64_t column = index % columns_;
      double* const sums =
          sums_.empty() ? nullptr : &sums_[(part * columns_ + column) * slots_ * kLanes<T>];
      worker->run(tile(index), tile(std::min(index + 1, count - 1)),
                  {&taps_[column * slots_], sums});
      threads.report_work(Worker::kHop * kLanes<T> * slots_);
    }
  }

  Tile tile(int64_t index) const {
    Tile result = stretches_[index / columns_];
    const int64_t first = index % columns_ * kLanes<T>;
    result.channels = {first, std::min(first + kLanes<T>, call_.channels)};
    return result;
  }

  // A value's channels come one after another, so the running total ends as their sum.
  void write_gradients() const {
    const T* last = nullptr;
    double total = 0;
    for_each_operand(arguments_.gradients, [&](T& value, int64_t channel, int64_t slot) {
      if (&value != std::exchange(last, &value)) total = 0;
      for (int64_t part = 0; part < call_.threads; ++part) {
        const int64_t column = part * columns_ + channel / kLanes<T>;
        total += sums_[(column * slots_ + slot) * kLanes<T> + channel % kLanes<T>];
      }
      value = total;
    });
  }

  // Calls visit(value, channel, slot) for each tap, skip and bias, and each channel that uses it.
  template <class Visit>
  void for_each_operand(const ConvOperands& operands, Visit visit) const {
    const auto each = [&](void* data, int64_t offset, int64_t stride, int64_t count, int64_t slot) {
      if (!data) return;
      const int64_t sharers = call_.channels / count;
      for (int64_t index = 0, channel = 0; index < count; ++index) {
        for (int64_t j = 0; j < sharers; ++j)
          visit(static_cast<T*>(data)[index * stride + offset], channel++, slot);
      }
    };
    const auto& [u, pre_gate, post_gate, kernel, reverse, skip, bias] = operands;
    for (int64_t j = 0; j <= reach_.behind; ++j)
      each(kernel.data, j, kernel.stride, call_.filters, reach_.ahead + j);
    for (int64_t j = 0; j < reach_.ahead; ++j)
      each(reverse.data, j, reverse.stride, call_.filters, reach_.ahead - 1 - j);
    each(skip.data, 0, skip.stride, skip.size, reach_.ahead);
    each(bias.data, 0, bias.stride, bias.size, slots_ - 1);
  }

  const Arguments& arguments_;
  const ConvCall& call_;
  const Reach reach_;
  const int64_t columns_, slots_;  // a column is a vector of channels
  std::vector<Vector<T>> taps_;    // [columns, slots]
  std::vector<double> sums_;       // [threads, columns, slots, lanes]
  std::vector<Tile> stretches_;    // the tiles of one column
};

}  // namespace lswm::conv
