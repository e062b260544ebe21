// One step of one layer of LSWM cells, for any width, in one launch that need not be cooperative.
//
// A job is a panel of 16 features, for one head and ROWS slots. A team is the jobs of one head and
// those slots. Each job takes two blocks: the first finds c, q, k and v, and the second finds h,
// which needs the whole team's c. Blocks take their parts in the order in which they start, first
// halves first. So a block waits only for blocks that are already running, however few fit at once.
//
// Every first half reads the team's whole old state. So it leaves its results in `fresh`, and the
// second half moves them into the state after its wait.
#include "common/decoder.h"
#include "cuda/recurrence/arithmetic.cuh"

namespace lswm::decoder {

constexpr int kWarps = THREADS / 32, kSlices = THREADS / kPanel;
// The inputs of one round of a product. A thread holds its weights for them all in registers.
constexpr int kDepth = ROWS == 1 ? 256 : 128;
static_assert(ROWS <= kWarps && ROWS * kDepth % THREADS == 0 && kPanel == 16);

// A head's input is multiplied by `shrinkage` and then by `factor`, as in csrc/cpu/recurrence.
struct Scale {
  float factor, shrinkage;
};

struct Shared {
  Vector<float, 4> inputs[ROWS][kDepth];  // of a round: u and the operands of Wq, Wk and Wv; or c
  float sums[kWarps][kWo][ROWS][kPanel];  // each warp's part of a product
  Scale scales[ROWS];
  u32 ticket;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

LSWM_DEVICE float add_lanes(float value, int from_distance) {
#pragma unroll
  for (int distance = from_distance; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

class Job {
 public:
  LSWM_DEVICE Job(const StackStep& step, int layer, float* fresh, u32 index)
      : step_(step),
        shared_(*shared_memory<Shared>()),
        fresh_(fresh),
        layer_(layer),
        width_(step.width),
        features_(step.heads * step.width),
        panels((width_ + kPanel - 1) / kPanel),
        team(index / panels),
        panel_(index % panels),
        head_(team % u32(step.heads)),
        first_slot_(team / u32(step.heads) * ROWS),
        row_(threadIdx.x / kPanel),
        feature_(panel_ * kPanel + threadIdx.x % kPanel) {}

  LSWM_DEVICE void find_cells() const {
    find_scales();
    __syncthreads();  // the scales are written before any thread reads them
    float a[kWo];
    multiply(kWf, a, [&](int row, int k) -> Vector<float, 4> {
      const auto old = [&](int field) { return load_global(state(row, field) + k); };
      const State<float> before = {old(kFieldH), old(kFieldC), old(kFieldQ), old(kFieldK),
                                   old(kFieldV)};
      const Scale scale = shared_.scales[row];
      const float u = mixed_input(scale.factor * (scale.shrinkage * input(row, k)), before);
      const Operands<float> all = operands(u, before);
      return {{all.u, all.q, all.k, all.v}};
    });
    if (!has_result()) return;
    const float c = load_global(state(row_, kFieldC) + feature_);
    store_global(fresh(row_, kFieldC) + feature_, next_cell(c, a[kWf], a[kWi], a[kWk], a[kWv]));
    store_global(fresh(row_, kFieldQ) + feature_, a[kWq]);
    store_global(fresh(row_, kFieldK) + feature_, a[kWk]);
    store_global(fresh(row_, kFieldV) + feature_, a[kWv]);
  }

  LSWM_DEVICE void prefetch_output_weights() const {
    constexpr int kLine = 128 / sizeof(ELEMENT);
    for (int at = threadIdx.x * kLine; at < width_ * kPanel; at += THREADS * kLine) {
      prefetch_l2_if(true, weights(kWo) + at);
    }
  }

  LSWM_DEVICE void find_outputs() const {
    float ao[1];
    multiply(kWo, ao, [&](int row, int k) -> Vector<float, 4> {
      return {{load_global(fresh(row, kFieldC) + k)}};
    });
    if (!has_result()) return;
    float y = 0;
    if (!step_.active || load_global(step_.active + slot(row_))) {
      float after[kFields];
#pragma unroll
      for (int i = kFieldC; i < kFields; ++i) after[i] = load_global(fresh(row_, i) + feature_);
      after[kFieldH] = next_hidden(ao[0], after[kFieldC], after[kFieldQ]);
      y = factor(kOnHidden) * after[kFieldH] + factor(kOnInput) * input(row_, feature_);
#pragma unroll
      for (int i = 0; i < kFields; ++i) store_global(state(row_, i) + feature_, after[i]);
    }
    store_global(static_cast<ELEMENT*>(step_.y) + place(row_) + feature_, from_float<ELEMENT>(y));
  }

 private:
  // Rows past the last slot repeat it, and store nothing.
  LSWM_DEVICE i64 slot(int row) const { return min(first_slot_ + row, int(step_.slots) - 1); }
  LSWM_DEVICE bool has_result() const {
    return row_ < ROWS && first_slot_ + row_ < step_.slots && feature_ < width_;
  }

  LSWM_DEVICE i64 place(int row) const { return slot(row) * features_ + head_ * width_; }
  LSWM_DEVICE float input(int row, int k) const {
    return to_float(load_global(static_cast<const ELEMENT*>(step_.x) + place(row) + k));
  }
  LSWM_DEVICE float* state(int row, int field) const {
    const i64 index = (slot(row) * step_.layers + layer_) * kFields + field;
    return static_cast<float*>(step_.state) + index * features_ + head_ * width_;
  }
  LSWM_DEVICE float* fresh(int row, int field) const {
    return fresh_ + (slot(row) * kFields + field) * features_ + head_ * width_;
  }
  LSWM_DEVICE float factor(int which) const {
    return load_global(static_cast<const float*>(step_.factors) + layer_ * kFactors + which);
  }
  LSWM_DEVICE i64 matrix_index(int matrix) const {
    return (layer_ * step_.heads + head_) * kMatrices + matrix;
  }
  LSWM_DEVICE const ELEMENT* weights(int matrix) const {
    const i64 panel = matrix_index(matrix) * panels + panel_;
    return static_cast<const ELEMENT*>(step_.panels) + panel * width_ * kPanel;
  }

  // A warp for each row. The second sum stands in where the first overflows.
  LSWM_DEVICE void find_scales() const {
    constexpr float kShrinkage = 0x1p-80f;
    const int row = threadIdx.x / 32;
    if (row >= ROWS) return;
    const float gain = factor(kInputGain), limit = factor(kInputLimit);
    float squares = 0, shrunk_squares = 0;
#pragma unroll 8
    for (int k = threadIdx.x % 32; k < width_; k += 32) {
      const float x = input(row, k), shrunk = kShrinkage * x;
      squares += x * x, shrunk_squares += shrunk * shrunk;
    }
    const float slope = reciprocal(limit * limit * width_);
    const float whole = reciprocal(gain * gain) + slope * add_lanes(squares, 1);
    const float shrunk = slope * add_lanes(shrunk_squares, 1);
    const bool overflows = whole > 0x1p127f;
    const Scale limited = {reciprocal(square_root(overflows ? shrunk : whole)),
                           overflows ? kShrinkage : 1.0f};
    if (threadIdx.x % 32 == 0) shared_.scales[row] = limit == 0 ? Scale{gain, 1.0f} : limited;
  }

  // The panel's part of kCount matrices' products, with their biases, where `has_result`. A thread
  // takes one feature and every kSlices-th input, for all rows. operand(row, k) gives the inputs.
  template <int kCount, class Operand>
  LSWM_DEVICE void multiply(int first, float (&results)[kCount], Operand operand) const {
    const int slice = threadIdx.x / kPanel, column = threadIdx.x % kPanel;
    float sums[kCount][ROWS] = {};
#pragma unroll 1
    for (int start = 0; start < width_; start += kDepth) {
      // All of a round's loads are issued before any is used, so it waits for memory once.
      ELEMENT held[kCount][kDepth / kSlices];
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        const ELEMENT* own = weights(first + m) + start * kPanel + threadIdx.x;
#pragma unroll
        for (int i = 0; i < kDepth / kSlices; ++i) {
          const bool exists = start + slice + i * kSlices < width_;
          held[m][i] = exists ? load_global(own + i * THREADS) : ELEMENT{};
        }
      }
#pragma unroll
      for (int cell = 0; cell < ROWS * kDepth; cell += THREADS) {
        const int row = (cell + threadIdx.x) / kDepth, k = (cell + threadIdx.x) % kDepth;
        const Vector<float, 4> values = operand(row, min(start + k, width_ - 1));
        store_shared(&shared_.inputs[row][k], start + k < width_ ? values : Vector<float, 4>{});
      }
      __syncthreads();  // the inputs are written before any thread reads them
#pragma unroll
      for (int i = 0; i < kDepth / kSlices; ++i) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          const Vector<float, 4> values = load_shared(&shared_.inputs[row][slice + i * kSlices]);
#pragma unroll
          for (int m = 0; m < kCount; ++m) {
            sums[m][row] += to_float(held[m][i]) * values.at[m < kWq ? 0 : m - kWi];
          }
        }
      }
      __syncthreads();  // they are read before the next round replaces them
    }
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float sum = add_lanes(sums[m][row], kPanel);
        if (slice % 2 == 0) shared_.sums[slice / 2][m][row][column] = sum;
      }
    }
    __syncthreads();  // every warp's sums are written before they are added up
    if (!has_result()) return;
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
      const float* bias = static_cast<const float*>(step_.bias) + matrix_index(first + m) * width_;
      results[m] = load_global(bias + feature_);
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) results[m] += shared_.sums[warp][m][row_][column];
    }
  }

  const StackStep& step_;
  Shared& shared_;
  float* const fresh_;
  const int layer_, width_, features_;

 public:
  const u32 panels, team;

 private:
  const int panel_, head_, first_slot_;
  const int row_, feature_;  // of the result that this thread finishes, if it has one
};

}  // namespace lswm::decoder

using namespace lswm;
using namespace lswm::decoder;

// x and y are this layer's. `fresh` is shaped like one layer's state. `counters` start at 0: the
// first gives out the tickets, and each team has one for its finished first halves.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    lswm_step(StackStep step, i64 layer, float* fresh, u32* counters) {
  u32& ticket = shared_memory<Shared>()->ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counters, 1);
  __syncthreads();  // the ticket is written before any thread reads it
  const u32 jobs = gridDim.x / 2;
  const Job job(step, layer, fresh, ticket % jobs);
  u32* const finished = counters + 1 + job.team;
  // A first half's loads and stores come before any second half's in its team, by this chain:
  //   __syncthreads → thread 0's release add → thread 0's acquire load → __syncthreads
  if (ticket < jobs) {
    job.find_cells();
    __syncthreads();
    if (threadIdx.x == 0) count_up_and_release(finished);
  } else {
    job.prefetch_output_weights();
    while (threadIdx.x == 0 && load_and_acquire(finished) < job.panels) continue;
    __syncthreads();
    job.find_outputs();
  }
}
