// The backward sweep. Each step records its gradients and operands on a short tape. When the tape
// is full, and still in cache, one product per matrix adds it to the weight's gradient.

#include <cmath>

#include "input_scale.h"
#include "prefetch.h"
#include "products.h"
#include "sweep.h"

namespace lswm {
namespace {

// Sums for each task's six matrices. Tasks are added up in order, so the bits never vary.
template <class T>
struct ParameterSums {
  Matrices<T> weight, bias;
};

// Takes one block of rows back through all of time.
template <class T>
class alignas(kCacheLine) BackwardBlock {
 public:
  BackwardBlock(const LswmBackward& call, const Matrices<T>& packed, const ParameterSums<T>& sums,
                int64_t task, const Block& block)
      : call_(call),
        block_(block),
        task_(task),
        width_(call.sweep.width),
        field_stride_(block.all_features()),
        tape_rows_(std::min(blocking(call.sweep).tape_rows, block.rows.size() * call.sweep.steps)),
        packed_(packed),
        sums_(sums),
        input_scale_(call.sweep),
        output_gain_(output_gain<T>(call.sweep)),
        x_(block.view_in_time<const T>(call.sweep.x, call.sweep.x_heads)),
        saved_(block.view<const T>(call.sweep.saved)),
        dy_(block.view_in_time<const T>(call.dy, call.sweep.heads)),
        dx_(block.view_in_time<T>(call.dx, call.sweep.heads)),
        carried_(block),
        gradients_(kMatrices, tape_rows_, width_),
        operands_(kMatrices - 1, tape_rows_, width_),
        products_(kMatrices, block.rows.size(), width_) {}

  void run(Crew& crew) {
    carried_.load(call_.dfinal_state);
    for (int64_t t = call_.sweep.steps - 1; t >= 0;) {
      const Step last = fill_tape(crew, t);
      if (call_.dweight)
        crew.share(all_panels(), [=](Range panels) { add_tape(last.tape_end(), panels); });
      if (input_scale_ && dx_) through_input_scale({last.t, t + 1});
      t = last.t - 1;
    }
    carried_.store(call_.dstate);
  }

 private:
  using V = Vector<T>;

  struct Step {
    int64_t t, live_rows, tape_row;  // row r records at tape_row + r

    int64_t tape_end() const { return tape_row + live_rows; }
  };

  Step step_at(int64_t t, int64_t tape_row) const { return {t, block_.live_rows(t), tape_row}; }
  Step step_before(Step step) const { return step_at(step.t - 1, step.tape_end()); }
  bool ends_tape(Step step) const {
    return step.t == 0 || step.tape_end() + block_.rows.size() > tape_rows_;
  }

  // Goes back from step t until the tape is full, and returns the last step taken.
  //
  // Each `share` ends in a barrier, because the next phase's products read every feature of the
  // gradients on the tape. A step's last phase also begins the step before it, on unused rows.
  Step fill_tape(Crew& crew, int64_t t) {
    Step step = step_at(t, 0);
    crew.share(all_panels(), [=](Range panels) { through_hidden(step, features(panels)); });
    for (;; step = step_before(step)) {
      crew.report_work(block_.multiply_adds_per_step());
      if (crew.is_alone() && step.t > 1) look_ahead(step.t - 1, step.live_rows);
      crew.share(all_panels(), [=](Range panels) {
        apply_transposed(kWo, step, panels);
        through_cell(step, features(panels));
      });
      crew.share(all_panels(), [=](Range panels) {
        for_each_cell_product(step.t, step.live_rows, panels,
                              [&](int m, Range some) { apply_transposed(m, step, some); });
        through_operands(step, features(panels));
        if (!ends_tape(step)) through_hidden(step_before(step), features(panels));
      });
      if (ends_tape(step)) return step;
    }
  }

  int64_t all_panels() const { return panel_count<T>(width_); }
  Range features(Range panels) const { return features_of<T>(panels, width_); }

  Panels<T> operand(int matrix) const { return operands_[operand_of(matrix)]; }

  // c, q, k and v before step t lie as in a saved step, and in the initial state after h.
  const T* fields_before(int64_t r, int64_t t) const {
    if (t > 0) return saved_.at(r, t - 1);
    return block_.state_row(static_cast<const T*>(call_.sweep.state), r) + field_stride_;
  }

  template <class Access>
  LSWM_INLINE V field(const T* fields, int index, Access access) const {
    return access.load(fields + index * field_stride_);
  }

  // Step t's own c, q, k and v are in cache already: the step after it reads them too.
  void look_ahead(int64_t t, int64_t rows) {
    prefetcher_.clear();
    for (int64_t r = 0; r < rows; ++r) {
      prefetcher_.add(x_.at(r, t));
      prefetcher_.add(dy_.at(r, t));
      prefetcher_.add(dx_.at(r, t));
      prefetcher_.add(saved_.at(r, t) + kU * field_stride_, kSavedFields - kU, field_stride_);
      prefetcher_.add(saved_.at(r, t - 1), kU, field_stride_);
    }
    prefetcher_.spread_over(kMatrices * tile_count<T>(rows, width_));
  }

  void apply_transposed(int matrix, Step step, Range panels) {
    multiply(gradients_[matrix].from_row(step.tape_row), step.live_rows,
             packed_[block_.head_in_wave * kMatrices + matrix], width_, panels, products_[matrix],
             prefetcher_);
  }

  void through_hidden(Step step, Range features) const {
    const T gain = output_gain_;
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      if (block_.control(r, step.t) == kHold) {
        hold(r, step, features);
        continue;
      }
      const T *saved = saved_.at(r, step.t), *dy = dy_.at(r, step.t);
      const int64_t n = step.tape_row + r;
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        State<V> d = carried_.get(r, j);
        if (dy) d.h += gain * access.load(dy + j);
        const V c = field(saved + j, kC, access), q = field(saved + j, kQ, access);
        gradients_[kWo](n, j) =
            hidden_backward(d, hidden_slopes(field(saved + j, kAo, access), c, q));
        operand(kWo)(n, j) = c;
        carried_.c()(r, j) = d.c, carried_.q()(r, j) = d.q;
      });
    }
  }

  void through_cell(Step step, Range features) const {
    for (int64_t r = 0; r < step.live_rows; ++r) {
      const Control control = block_.control(r, step.t);
      if (control == kHold) continue;
      const T *saved = saved_.at(r, step.t), *before = fields_before(r, step.t);
      const int64_t n = step.tape_row + r;
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        const auto now = [&](Saved index) LSWM_INLINE { return field(saved + j, index, access); };
        State<V> d = carried_.get(r, j);
        d.c += products_[kWo](r, j);
        const V c_before = control == kReset ? default_state<V>().c : field(before + j, kC, access);
        const Deltas<V> e =
            cell_backward(d, cell_slopes(c_before, now(kAf), now(kAi), now(kK), now(kV)));
        gradients_[kWf](n, j) = e.f, gradients_[kWi](n, j) = e.i;
        gradients_[kWq](n, j) = e.q, gradients_[kWk](n, j) = e.k, gradients_[kWv](n, j) = e.v;
        carried_.c()(r, j) = d.c;
      });
    }
  }

  void through_operands(Step step, Range features) const {
    const bool clip = std::isfinite(call_.grad_clip);
    const V limit = broadcast<T>(call_.grad_clip);
    for (int64_t r = 0; r < step.live_rows; ++r) {
      const Control control = block_.control(r, step.t);
      if (control == kHold) continue;
      const T *saved = saved_.at(r, step.t), *previous = fields_before(r, step.t);
      T* dx = dx_.at(r, step.t);
      const int64_t n = step.tape_row + r;
      for_each_vector<T>(features, [&](int64_t j, auto access) LSWM_INLINE {
        const auto was = [&](Saved index)
                             LSWM_INLINE { return field(previous + j, index, access); };
        const auto product = [&](Matrix m) LSWM_INLINE { return products_[m](r, j); };
        const State<V> before = control == kReset
                                    ? default_state<V>()
                                    : State<V>{V{}, was(kC), was(kQ), was(kK), was(kV)};
        const V u = field(saved + j, kU, access);
        State<V> d = carried_.get(r, j);
        operands_backward(d,
                          {product(kWf) + product(kWi), product(kWq), product(kWk), product(kWv)},
                          operand_slopes(u, before));
        const Operands<V> a = operands(u, before);
        operand(kWi)(n, j) = a.u;
        operand(kWq)(n, j) = a.q, operand(kWk)(n, j) = a.k, operand(kWv)(n, j) = a.v;
        if (dx) access.store(dx + j, d.h);
        if (clip) d = clamped(d, limit);
        if (control == kReset) d = State<V>{};
        carried_.set(r, j, d);
      });
    }
  }

  // This needs all of a step's dx, so it waits until a tape's steps are done.
  void through_input_scale(Range steps) const {
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      for (int64_t t = steps.begin; t < steps.end; ++t) {
        if (block_.control(r, t) != kHold) input_scale_.backward(x_.at(r, t), dx_.at(r, t));
      }
    }
  }

  // A step past the end of a row passes the gradients on, and must add nothing to the weights'.
  void hold(int64_t r, Step step, Range features) const {
    T* dx = dx_.at(r, step.t);
    const int64_t n = step.tape_row + r;
    for_each_vector<T>(features, [&](int64_t j, auto access) {
      if (dx) access.store(dx + j, V{});
      if (r >= step.live_rows) return;
      for (int m = 0; m < kMatrices; ++m) gradients_[m](n, j) = operand(m)(n, j) = V{};
    });
  }

  void add_tape(int64_t recorded, Range panels) const {
    for (int m = 0; m < kMatrices; ++m) {
      const int64_t index = task_ * kMatrices + m;
      accumulate_transposed(gradients_[m], operand(m), recorded, width_, panels,
                            sums_.weight[index]);
      accumulate_rows(gradients_[m], recorded, panels, sums_.bias[index]);
    }
  }

  const LswmBackward& call_;
  const Block& block_;
  const int64_t task_, width_, field_stride_, tape_rows_;
  const Matrices<T>& packed_;
  const ParameterSums<T>& sums_;
  const InputScale<T> input_scale_;
  const T output_gain_;
  const InTime<const T> x_;
  const Sequence<const T> saved_;
  const InTime<const T> dy_;
  const InTime<T> dx_;
  const BlockState<T> carried_;
  const Matrices<T> gradients_, operands_;  // the tape
  const Matrices<T> products_;              // of each transposed weight with its gradients
  Prefetcher<T> prefetcher_;                // stays empty where a crew shares the block
};

template <class T>
void store_parameter_gradients(const LswmBackward& call, const ParameterSums<T>& sums, Range heads,
                               Threads threads) {
  const LswmSweep& sweep = call.sweep;
  for_each_weight_panel<T>(sweep, heads, threads, [&](int64_t own, int64_t matrix, Range features) {
    const int64_t first = own / kMatrices * sweep.row_groups * kMatrices + own % kMatrices;
    const auto store_row = [&](const Matrices<T>& parts, int64_t row, T* to) {
      for_each_vector<T>(features, [&](int64_t j, auto access) {
        Vector<T> sum{};
        for (int64_t g = 0; g < sweep.row_groups; ++g) sum += parts[first + g * kMatrices](row, j);
        access.store(to + j, sum);
      });
    };
    for (int64_t row = 0; row < sweep.width; ++row) {
      store_row(sums.weight, row,
                static_cast<T*>(call.dweight) + (matrix * sweep.width + row) * sweep.width);
    }
    store_row(sums.bias, 0, static_cast<T*>(call.dbias) + matrix * sweep.width);
  });
}

template <class T>
void backward(const LswmBackward& call, Range heads, Threads threads) {
  const LswmSweep& sweep = call.sweep;
  const Matrices<T> packed(heads.size() * kMatrices, sweep.width);
  for_each_weight_panel<T>(sweep, heads, threads, [&](int64_t own, int64_t matrix, Range features) {
    pack(weight_matrix<T>(sweep, matrix), sweep.width, features, packed[own]);
  });

  const int64_t summed = call.dweight ? heads.size() * sweep.row_groups * kMatrices : 0;
  const ParameterSums<T> sums{{summed, sweep.width}, {summed, 1, sweep.width}};
  for_each_block(sweep, heads, threads, [&](int64_t task, const Block& block, Crew& crew) {
    BackwardBlock<T>(call, packed, sums, task, block).run(crew);
  });
  if (call.dweight) store_parameter_gradients(call, sums, heads, threads);
}

}  // namespace
}  // namespace lswm

LswmStatus lswm_backward(const LswmBackward* call, const LswmHost* host) {
  using namespace lswm;
  prefer_huge_pages(call->sweep, call->dx);
  return run_sweep(call->sweep, *host, [&](auto element, Range heads, Threads threads) {
    backward<decltype(element)>(*call, heads, threads);
  });
}
