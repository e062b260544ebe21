// Sums the weights' and the biases' gradients, for bf16 heads so narrow that memory is the limit.
//
// It reads the deltas from the tape and rebuilds the operands from the forward's records, so no
// operand is ever written to global memory. A block takes a 64 × 64 corner of all six matrices and
// a piece of the steps. Its partial sums are added up afterwards, in a fixed order.
//
// The steps go by in stages of 32. Each warp stages a run of four steps of one row in shared
// memory, and then multiplies the whole stage for its own 16 outputs and 32 inputs.
#include "cuda/recurrence/record.cuh"

using namespace lswm;

constexpr int kSide = 64, kCorners = kWidth / kSide;  // along each side
constexpr int kWarps = THREADS / 32, kRunSteps = 4, kStage = kWarps * kRunSteps;
constexpr int kOperands = kMatrices - 1;  // Wf and Wi share u
static_assert(kWarps == 8 && kSame<Element, bf16>);

struct GradientsCall {
  i64 rows, steps, heads, width, pieces;
  const float* first_state;
  Sequence<const u32> control;
  Sequence<const Element> saved;
  Sequence<const Element> tape;
  i64 plane_stride;  // of the tape, in bytes
  float* dweight;    // [pieces, heads, 6, width, width]
  float* dbias;      // [pieces, heads, 6, width]
};

// [step][feature]. The padding moves the eight rows that `load_matrices` reads to different banks.
using Plane = Element[kStage][kSide + 8];

struct Shared {
  Plane deltas[2][kMatrices];  // one stage arrives while the other is multiplied
  Plane operands[kOperands];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Corner {
  i64 head, piece;
  int first_output, first_input;

  // The corners of a piece are adjacent blocks, which read the same steps while those are in L2.
  LSWM_DEVICE explicit Corner(const GradientsCall& call)
      : head(blockIdx.x / (kCorners * kCorners) % u32(call.heads)),
        piece(blockIdx.x / (kCorners * kCorners) / u32(call.heads)),
        first_output(blockIdx.x / kCorners % kCorners * kSide),
        first_input(blockIdx.x % kCorners * kSide) {}
};

// A warp's run, on its way from global to shared memory. A lane has two adjacent input features.
class Run {
 public:
  LSWM_DEVICE Run(const GradientsCall& call, const Corner& corner) : call_(call), corner_(corner) {}

  // Starts to fetch the run with this index. Steps past the end count as held, with zero deltas.
  LSWM_DEVICE void request(u32 index, Plane (&deltas)[kMatrices]) {
    const u32 runs_per_row = (u32(call_.steps) + kRunSteps - 1) / kRunSteps,
              lane = threadIdx.x % 32;
    const i64 row = index / runs_per_row;
    const int first = index % runs_per_row * kRunSteps;
    const int steps = row < call_.rows ? call_.steps : 0, width = call_.width;

    using Eight = Vector<u32, 4>;
    const int output = corner_.first_output + lane % 8 * 8, t = first + lane / 8;
    const auto* from = reinterpret_cast<const u8*>(call_.tape.at(row, t, corner_.head) + output);
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      auto* to = reinterpret_cast<Eight*>(deltas[m][own_step(lane / 8)]) + lane % 8;
      const auto* eight = reinterpret_cast<const Eight*>(from + m * call_.plane_stride);
      copy_async(to, eight, t < steps && output < width);
    }
    commit_copies();

    const int input = corner_.first_input + 2 * lane;
#pragma unroll
    for (int i = -1; i < kRunSteps; ++i) {
      const bool exists = first + i >= 0 && first + i < steps;
      const auto* records =
          reinterpret_cast<const Record::Chunk*>(call_.saved.at(row, first + i, corner_.head));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool real = exists && input + j < width;
        records_[i + 1][j].set_chunk(0, real ? load_global(records + input + j) : Record::Chunk{});
      }
      if (i < 0) continue;
      const u32* control = call_.control.at(row, first + i, 0);
      controls_[i] = !exists ? kHold : call_.control.data ? load_global(control) : kRun;
    }
    if (first == 0 && steps > 0) start_from_state(row, input);
  }

  LSWM_DEVICE void rebuild(Plane (&planes)[kOperands]) const {
#pragma unroll
    for (int i = 0; i < kRunSteps; ++i) {
      float values[kOperands][2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Record& own = records_[i + 1][j];
        const Operands<float> in = operands(own[kU], records_[i][j].state(controls_[i] == kReset));
        values[0][j] = in.u, values[1][j] = in.q, values[2][j] = in.k, values[3][j] = in.v;
        values[4][j] = own[kC];
      }
      // A held step's deltas are zero, but zero times a NaN in its operands would not be.
      using Pair = Packed<Element, 2>;
#pragma unroll
      for (int o = 0; o < kOperands; ++o) {
        Pair* to = reinterpret_cast<Pair*>(planes[o][own_step(i)]) + threadIdx.x % 32;
        store_shared(to, controls_[i] == kHold ? Pair{} : Pair::from(values[o]));
      }
    }
  }

 private:
  LSWM_DEVICE static u32 own_step(u32 i) { return threadIdx.x / 32 * kRunSteps + i; }

  // Rounded as a record is, which is how the backward sweep saw it.
  LSWM_DEVICE void start_from_state(i64 row, int input) {
    const i64 field = call_.heads * call_.width;
    const float* h = call_.first_state + row * 5 * field + corner_.head * call_.width + input;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto load = [&](int i) { return load_global(h + i * field + j); };
      if (input + j < call_.width) {
        records_[0][j] = Record::from({0.0f, load(1), load(2), load(3), load(4)});
      }
    }
  }

  const GradientsCall& call_;
  const Corner& corner_;
  Record records_[kRunSteps + 1][2];  // from the step before the run
  u32 controls_[kRunSteps];
};

// A warp's 16 outputs by 32 inputs of each matrix, as four mma tiles. One more tile sums the
// biases' gradients: matrix m's deltas are multiplied by ones in its column m.
class Sums {
 public:
  LSWM_DEVICE void add(const Plane (&deltas)[kMatrices], const Plane (&planes)[kOperands]) {
    const u32 lane = threadIdx.x % 32, ones = round_pair<Element>(1.0f, 1.0f);
#pragma unroll
    for (int first = 0; first < kStage; first += 16) {
      Vector<u32, 4> b[2];
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        const Element* outputs = deltas[m][first + lane / 16 * 8 + lane % 8] + own_output();
        const Vector<u32, 4> a = load_matrices<true>(outputs + lane / 8 % 2 * 8);
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const Element* inputs = planes[max(m - 1, 0)][first + lane % 16] + own_input();
          if (m != kWi) b[n] = load_matrices<true>(inputs + 16 * n + lane / 16 * 8);
          mma<Element>(sums_[m][2 * n], a, b[n].at[0], b[n].at[1]);
          mma<Element>(sums_[m][2 * n + 1], a, b[n].at[2], b[n].at[3]);
        }
        const u32 column = lane / 4 == m ? ones : 0;
        mma<Element>(biases_, a, column, column);
      }
    }
  }

  LSWM_DEVICE void store(const GradientsCall& call, const Corner& corner) const {
    const int lane = threadIdx.x % 32, width = call.width;
    const int first_input = corner.first_input + own_input() + lane % 4 * 2;
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int output = corner.first_output + own_output() + 8 * half + lane / 4;
        const i64 row =
            ((corner.piece * call.heads + corner.head) * kMatrices + m) * width + output;
        const bool has_bias = corner.first_input + own_input() == 0 && lane % 4 == m / 2;
        store_global_if(output < width && has_bias, call.dbias + row, biases_[2 * half + m % 2]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int input = first_input + i / 2 * 8 + i % 2;
          const float sum = sums_[m][i / 2][2 * half + i % 2];
          store_global_if(output < width && input < width, call.dweight + row * width + input, sum);
        }
      }
    }
  }

 private:
  LSWM_DEVICE static int own_output() { return threadIdx.x / 64 * 16; }
  LSWM_DEVICE static int own_input() { return threadIdx.x / 32 % 2 * 32; }

  float sums_[kMatrices][4][4] = {}, biases_[4] = {};
};

extern "C" __global__ void __launch_bounds__(THREADS) lswm_gradients(const GradientsCall call) {
  Shared& shared = *shared_memory<Shared>();
  const Corner corner(call);
  const u32 runs = call.rows * ((call.steps + kRunSteps - 1) / kRunSteps),
            stride = call.pieces * kWarps;
  Run run(call, corner);
  Sums sums;

  u32 first = corner.piece * kWarps;
  run.request(first + threadIdx.x / 32, shared.deltas[0]);
#pragma unroll 1
  for (u32 slot = 0; first < runs; slot ^= 1) {
    run.rebuild(shared.operands);
    first += stride;
    run.request(first + threadIdx.x / 32, shared.deltas[slot ^ 1]);
    await_copies<1>();
    __syncthreads();  // every warp's run is in place
    sums.add(shared.deltas[slot], shared.operands);
    __syncthreads();  // every warp has read this stage, so the next may overwrite it
  }
  await_copies<0>();
  sums.store(call, corner);
}
