// What the forward and the backward share: how a sweep is cut up, and how its tensors are reached.
//
// A task is one head and a group of rows. It takes them in blocks, each through all of time, so
// tasks never wait for each other. Wide layers with few rows run their tasks one after another
// instead, and a crew of threads shares the features of each phase of a step.
//
// Heads are taken in waves. Packed weights are padded to whole panels, which makes those of a
// narrow head hundreds of times larger, so only one wave's exist at a time.
#pragma once

#include "../simd.h"
#include "../threads.h"
#include "crew.h"
#include "lswm.h"
#include "products.h"

// After simd.h, which declares `damping`.
#include "../../common/cell.h"

namespace lswm {

constexpr int kStateFields = 5;
constexpr int64_t kWaveHeads = 256;

// How many rows go through time together, and how many the backward's tape holds.
struct Blocking {
  int64_t block_rows, tape_rows;
};

// Where a head's weights fit in L2, few rows leave room for them there. Wider heads load their
// weights anew for each block and their gradients for each tape, so both take more rows.
inline Blocking blocking(const LswmSweep& sweep) {
  constexpr int64_t kCachedBytes = 512 << 10;
  const bool cached = kMatrices * sweep.width * sweep.width * sweep.element_size <= kCachedBytes;
  return cached ? Blocking{18, 80} : Blocking{48, 192};
}

// A [rows, steps, ...] tensor as one block sees it: from its first row and its head's first
// feature.
template <class T>
class Sequence {
 public:
  Sequence(const LswmSequence& whole, int64_t row, int64_t feature)
      : data_(whole.data ? static_cast<T*>(whole.data) + row * whole.row_stride + feature
                         : nullptr),
        row_stride_(whole.row_stride),
        step_stride_(whole.step_stride) {}

  explicit operator bool() const { return data_; }
  // Null if the tensor is absent.
  T* at(int64_t row, int64_t t) const {
    return data_ ? data_ + row * row_stride_ + t * step_stride_ : nullptr;
  }

 private:
  T* data_;
  int64_t row_stride_, step_stride_;
};

// x, y or a gradient of one. They lie in the order of time, which a reversed head does not follow.
template <class T>
class InTime : Sequence<T> {
 public:
  InTime(const Sequence<T>& sequence, int64_t most_reversed, const int64_t* lengths)
      : Sequence<T>(sequence), most_reversed_(most_reversed), lengths_(lengths) {}

  using Sequence<T>::operator bool;
  T* at(int64_t row, int64_t t) const {
    const int64_t reversed = lengths_ ? std::min(lengths_[row], most_reversed_) : most_reversed_;
    return Sequence<T>::at(row, t < reversed ? reversed - 1 - t : t);
  }

 private:
  int64_t most_reversed_;  // steps
  const int64_t* lengths_;
};

// One head's share of some consecutive rows. It lies on the stack of a crew's leader, like the
// object that runs it, and both have cache lines of their own because the helpers keep reading
// them.
struct alignas(kCacheLine) Block {
  const LswmSweep& sweep;
  int64_t head, head_in_wave;
  Range rows;

  int64_t all_features() const { return sweep.heads * sweep.width; }

  template <class T>
  Sequence<T> view(const LswmSequence& tensor) const {
    return {tensor, rows.begin, head * sweep.width};
  }

  // For a tensor with so many heads.
  template <class T>
  InTime<T> view_in_time(const LswmSequence& tensor, int64_t heads) const {
    const bool reversed = head >= sweep.heads - sweep.reversed_heads;
    return {{tensor, rows.begin, head % heads * sweep.width},
            reversed ? sweep.steps : 0,
            reversed && sweep.lengths ? sweep.lengths + rows.begin : nullptr};
  }

  // Row r of a [rows, 5, all features] state; its fields lie all_features() apart.
  template <class T>
  T* state_row(T* state, int64_t r) const {
    return state + (rows.begin + r) * kStateFields * all_features() + head * sweep.width;
  }

  int64_t multiply_adds_per_step() const {
    return rows.size() * kMatrices * sweep.width * sweep.width;
  }

  Control control(int64_t r, int64_t t) const {
    const Sequence<const Control> controls(sweep.control, rows.begin, 0);
    return controls ? *controls.at(r, t) : kRun;
  }

  // Rows from here on are held at step t, so the products leave them out.
  int64_t live_rows(int64_t t) const {
    int64_t count = rows.size();
    while (count > 0 && control(count - 1, t) == kHold) --count;
    return count;
  }
};

// The five fields of a block's state, or of its gradient.
template <class T>
class BlockState {
 public:
  using V = Vector<T>;

  explicit BlockState(const Block& block)
      : block_(block), fields_(kStateFields, block.rows.size(), block.sweep.width) {}

  Panels<T> h() const { return fields_[0]; }
  Panels<T> c() const { return fields_[1]; }
  Panels<T> q() const { return fields_[2]; }
  Panels<T> k() const { return fields_[3]; }
  Panels<T> v() const { return fields_[4]; }

  LSWM_INLINE State<V> get(int64_t r, int64_t j) const {
    return {h()(r, j), c()(r, j), q()(r, j), k()(r, j), v()(r, j)};
  }
  LSWM_INLINE void set(int64_t r, int64_t j, const State<V>& s) const {
    h()(r, j) = s.h, c()(r, j) = s.c, q()(r, j) = s.q, k()(r, j) = s.k, v()(r, j) = s.v;
  }

  void load(const void* state) const {
    for_each(static_cast<const T*>(state), [](V& own, const T* from, auto access) {  //
      own = access.load(from);
    });
  }
  void store(void* state) const {
    for_each(static_cast<T*>(state), [](V& own, T* to, auto access) { access.store(to, own); });
  }

 private:
  template <class Element, class Body>
  void for_each(Element* state, Body body) const {
    for (int64_t r = 0; r < block_.rows.size(); ++r) {
      for (int field = 0; field < kStateFields; ++field) {
        Element* values = block_.state_row(state, r) + field * block_.all_features();
        for_each_vector<T>({0, block_.sweep.width}, [&](int64_t j, auto access) {
          body(fields_[field](r, j), values + j, access);
        });
      }
    }
  }

  const Block& block_;
  Matrices<T> fields_;
};

// Calls body(task, block, the crew that runs it) for every block of a wave.
template <class Body>
void for_each_block(const LswmSweep& sweep, Range heads, Threads threads, Body body) {
  const Threads by_task = sweep.crew_size > 1 ? threads.alone() : threads;
  by_task.share_long(heads.size() * sweep.row_groups, [&](Range tasks) {
    Crew::run(threads, sweep.crew_size, [&](Crew& crew) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        const int64_t head = task / sweep.row_groups;
        const Range rows = Range{0, sweep.rows}.piece(task % sweep.row_groups, sweep.row_groups);
        const int64_t blocks = ceil_div(rows.size(), blocking(sweep).block_rows);
        for (int64_t b = 0; b < blocks; ++b) {
          body(task, Block{sweep, heads.begin + head, head, rows.piece(b, blocks)}, crew);
        }
      }
    });
  });
}

// Calls body(matrix, some of `panels`) for Wf to Wv. Odd steps take them in reverse, so where the
// weights overflow the cache, a step begins with those that the last step left in it.
template <class Body>
LSWM_INLINE inline void for_each_cell_product(int64_t t, int64_t rows, Range panels, Body body) {
  const int64_t size = panels_at_once(rows), groups = ceil_div(panels.size(), size);
  const auto in_turn = [t](int64_t i, int64_t count) { return t % 2 ? count - 1 - i : i; };
  for (int m = 0; m < kWo; ++m) {
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t first = panels.begin + size * in_turn(g, groups);
      body(in_turn(m, kWo), Range{first, std::min(first + size, panels.end)});
    }
  }
}

// The index of a matrix's operand among u, u·ss(q'), u·ss(k'), u·ss(v') and c. Wf and Wi share u.
constexpr int operand_of(int matrix) { return std::max(matrix - kWi, 0); }

// Calls body(a matrix's index in the wave, its index in the whole weight, features) for each panel
// of a wave's matrices.
template <class T, class Body>
void for_each_weight_panel(const LswmSweep& sweep, Range heads, Threads threads, Body body) {
  const int64_t panels = panel_count<T>(sweep.width);
  threads.share(heads.size() * kMatrices * panels, [&](Range pieces) {
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const int64_t matrix = piece / panels, panel = piece % panels;
      body(matrix, heads.begin * kMatrices + matrix,
           features_of<T>({panel, panel + 1}, sweep.width));
    }
  });
}

template <class T>
const T* weight_matrix(const LswmSweep& sweep, int64_t index) {
  return static_cast<const T*>(sweep.weight) + index * sweep.width * sweep.width;
}

template <class T>
T output_gain(const LswmSweep& sweep) {
  return sweep.output_gain ? *static_cast<const T*>(sweep.output_gain) : 1;
}

// Where an output is a slice, this covers the gaps between its rows too. Later calls fill those.
inline void prefer_huge_pages(const LswmSweep& sweep, const LswmSequence& output) {
  const int64_t extent = (sweep.rows - 1) * output.row_stride + sweep.steps * output.step_stride;
  if (output.data) prefer_huge_pages(output.data, extent * sweep.element_size);
}

// Calls body(a zero of the element type, heads, threads) for each wave.
template <class Body>
LswmStatus run_sweep(const LswmSweep& sweep, const LswmHost& host, Body body) {
  return run_kernel(host, [&](Threads threads) {
    const int64_t waves = ceil_div(sweep.heads, kWaveHeads);
    for (int64_t wave = 0; wave < waves; ++wave) {
      const Range heads = Range{0, sweep.heads}.piece(wave, waves);
      sweep.element_size == sizeof(float) ? body(0.0f, heads, threads) : body(0.0, heads, threads);
    }
  });
}

}  // namespace lswm
