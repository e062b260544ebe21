// The forward sweep. A step's saved values lie as [8 fields][all features].

#include "input_scale.h"
#include "prefetch.h"
#include "products.h"
#include "sweep.h"
#include "unpacked.h"

namespace lswm {
namespace {

// Takes one block of rows through all of time.
template <class T>
class alignas(kCacheLine) ForwardBlock {
 public:
  ForwardBlock(const LswmForward& call, const Matrices<T>& packed, const Block& block)
      : call_(call),
        block_(block),
        width_(call.sweep.width),
        field_stride_(block.all_features()),
        packed_(packed),
        bias_(static_cast<const T*>(call.bias) + block.head * kMatrices * width_),
        input_scale_(call.sweep),
        output_gain_(output_gain<T>(call.sweep)),
        x_(block.view_in_time<const T>(call.sweep.x, call.sweep.x_heads)),
        y_(block.view_in_time<T>(call.y, call.sweep.heads)),
        saved_(block.view<T>(call.sweep.saved)),
        state_(block),
        operands_(4, block.rows.size(), width_),
        products_(kMatrices, block.rows.size(), width_) {}

  // Each `share` ends in a barrier, because the next phase's products read every feature. A phase
  // writes nothing that its own products read.
  void run(Crew& crew) {
    const int64_t all_panels = panel_count<T>(width_), steps = call_.sweep.steps;
    state_.load(call_.sweep.state);
    if (steps > 0) mix_input(0, {0, width_});
    for (int64_t t = 0; t < steps; ++t) {
      crew.report_work(block_.multiply_adds_per_step());
      const int64_t live = block_.live_rows(t);
      if (crew.is_alone() && t + 1 < steps) look_ahead(t + 1, live);
      crew.share(all_panels, [=](Range panels) {
        for_each_cell_product(t, live, panels, [&](int m, Range some) {
          apply(m, operands_[operand_of(m)], live, some);
        });
        update_cell(t, features(panels));
      });
      crew.share(all_panels, [=](Range panels) {
        apply(kWo, state_.c(), live, panels);
        update_hidden(t, features(panels));
        if (t + 1 < steps) mix_input(t + 1, features(panels));
      });
    }
    state_.store(call_.final_state);
  }

 private:
  using V = Vector<T>;

  Range features(Range panels) const { return features_of<T>(panels, width_); }

  // Step t ends by mixing in the input of the step after it.
  void look_ahead(int64_t t, int64_t rows) {
    prefetcher_.clear();
    for (int64_t r = 0; r < rows; ++r) {
      if (t + 1 < call_.sweep.steps) prefetcher_.add(x_.at(r, t + 1));
      prefetcher_.add(y_.at(r, t));
      prefetcher_.add(saved_.at(r, t), kSavedFields, field_stride_);
    }
    prefetcher_.spread_over(kMatrices * tile_count<T>(rows, width_));
  }

  void apply(int matrix, Panels<T> operand, int64_t rows, Range panels) {
    if (call_.sweep.pack_weights) {
      multiply(operand, rows, packed_[block_.head_in_wave * kMatrices + matrix], width_, panels,
               products_[matrix], prefetcher_);
    } else {
      const T* weight = weight_matrix<T>(call_.sweep, block_.head * kMatrices + matrix);
      multiply_unpacked(operand, rows, weight, width_, panels, products_[matrix]);
    }
  }

  template <class Access>
  LSWM_INLINE V linear(int matrix, int64_t r, int64_t j, Access access) const {
    return products_[matrix](r, j) + access.load(bias_ + matrix * width_ + j);
  }

  void mix_input(int64_t t, Range features) const {
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      const Control control = block_.control(r, t);
      if (control == kHold) {
        hold(r, t, features);
        continue;
      }
      const T* x = x_.at(r, t);
      const auto scale = input_scale_.of(x);
      T* saved = saved_.at(r, t);
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        const State<V> before = control == kReset ? default_state<V>() : state_.get(r, j);
        const Operands<V> a = operands(mixed_input(scale(access.load(x + j)), before), before);
        operands_[0](r, j) = a.u;
        operands_[1](r, j) = a.q;
        operands_[2](r, j) = a.k;
        operands_[3](r, j) = a.v;
        if (saved) access.store(saved + kU * field_stride_ + j, a.u);
      });
    }
  }

  void update_cell(int64_t t, Range features) const {
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      const Control control = block_.control(r, t);
      if (control == kHold) continue;
      T* saved = saved_.at(r, t);
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        const V af = linear(kWf, r, j, access), ai = linear(kWi, r, j, access);
        const V q = linear(kWq, r, j, access), k = linear(kWk, r, j, access);
        const V c_before = control == kReset ? default_state<V>().c : state_.c()(r, j);
        const V v = linear(kWv, r, j, access), c = next_cell(c_before, af, ai, k, v);
        state_.c()(r, j) = c, state_.q()(r, j) = q, state_.k()(r, j) = k, state_.v()(r, j) = v;
        if (!saved) return;
        save_state(saved + j, c, q, k, v, access);
        access.store(saved + kAf * field_stride_ + j, af);
        access.store(saved + kAi * field_stride_ + j, ai);
      });
    }
  }

  void update_hidden(int64_t t, Range features) const {
    const T gain = output_gain_;
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      if (block_.control(r, t) == kHold) continue;
      T *y = y_.at(r, t), *saved = saved_.at(r, t);
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        const V ao = linear(kWo, r, j, access);
        const V h = next_hidden(ao, state_.c()(r, j), state_.q()(r, j));
        state_.h()(r, j) = h;
        if (y) access.store(y + j, gain * h);
        if (saved) access.store(saved + kAo * field_stride_ + j, ao);
      });
    }
  }

  // A step past the end of a row leaves its state alone, and outputs zeros.
  void hold(int64_t r, int64_t t, Range features) const {
    T *y = y_.at(r, t), *saved = saved_.at(r, t);
    for_each_vector<T>(features, [&](int64_t j, auto access) {
      if (y) access.store(y + j, V{});
      if (!saved) return;
      const State<V> s = state_.get(r, j);
      save_state(saved + j, s.c, s.q, s.k, s.v, access);
      for (int field : {kU, kAf, kAi, kAo}) access.store(saved + field * field_stride_ + j, V{});
    });
  }

  template <class Access>
  LSWM_INLINE void save_state(T* saved, V c, V q, V k, V v, Access access) const {
    access.store(saved + kC * field_stride_, c);
    access.store(saved + kQ * field_stride_, q);
    access.store(saved + kK * field_stride_, k);
    access.store(saved + kV * field_stride_, v);
  }

  const LswmForward& call_;
  const Block& block_;
  const int64_t width_, field_stride_;
  const Matrices<T>& packed_;
  const T* const bias_;
  const InputScale<T> input_scale_;
  const T output_gain_;
  const InTime<const T> x_;
  const InTime<T> y_;
  const Sequence<T> saved_;
  const BlockState<T> state_;
  const Matrices<T> operands_;  // u, u·ss(q'), u·ss(k'), u·ss(v')
  const Matrices<T> products_;  // of each weight with its operand
  Prefetcher<T> prefetcher_;    // stays empty where a crew shares the block
};

template <class T>
void forward(const LswmForward& call, Range heads, Threads threads) {
  const LswmSweep& sweep = call.sweep;
  const Matrices<T> packed(sweep.pack_weights ? heads.size() * kMatrices : 0, sweep.width);
  if (sweep.pack_weights) {
    for_each_weight_panel<T>(
        sweep, heads, threads, [&](int64_t own, int64_t matrix, Range features) {
          pack_transposed(weight_matrix<T>(sweep, matrix), sweep.width, features, packed[own]);
        });
  }
  for_each_block(sweep, heads, threads, [&](int64_t, const Block& block, Crew& crew) {
    ForwardBlock<T>(call, packed, block).run(crew);
  });
}

}  // namespace
}  // namespace lswm

LswmStatus lswm_forward(const LswmForward* call, const LswmHost* host) {
  using namespace lswm;
  prefer_huge_pages(call->sweep, call->y);
  prefer_huge_pages(call->sweep, call->sweep.saved);
  return run_sweep(call->sweep, *host, [&](auto element, Range heads, Threads threads) {
    forward<decltype(element)>(*call, heads, threads);
  });
}
