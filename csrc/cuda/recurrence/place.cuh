// Which row and features a thread carries through time.
//
// A job is all steps of some rows of one head, and a team is the threads that run it. The rows of a
// job sit in the team's seats. A grid's job may have more rows than seats, which then take turns
// within each phase, so that each turn's operands travel while the others are computed.
#pragma once

#include "cuda/recurrence/reversal.cuh"
#include "cuda/recurrence/settings.cuh"

// Unrolled, so that arrays by feature stay in registers.
#define LSWM_EACH_FEATURE(j) _Pragma("unroll") for (int j = 0; j < kFeatures; ++j)

namespace lswm {

constexpr int kFeatures = FEATURES;  // per thread, adjacent
constexpr int kSeats = SEATS;
constexpr bool kBackward = BACKWARD;
constexpr bool kReverses = REVERSES;
constexpr bool kTakesTurns = TAKES_TURNS;

// In the forward, Wf and Wi share their operand.
template <Phase kPhase>
constexpr int kOperandsIn = kPhase == kCellPhase ? 3 + kBackward : 2;

// A thread's entries of a phase's operands, and of the six matrices' results.
template <Phase kPhase>
using Sent = float[kFeatures][kOperandsIn<kPhase>];
using Products = float[kFeatures][kMatrices];

struct Sizes {
  i64 rows, steps, heads, width, rows_per_turn, turns, first_job;
  i64 ring_buffers, steps_per_fence;  // the first is a power of two; see grid/ring.cuh
  Reversal reversal;
};

LSWM_DEVICE int turns_of(const Sizes& sizes) {
  const int turns = kTakesTurns ? sizes.turns : 1;
  __builtin_assume(turns > 0);
  return turns;
}

// Steps are counted in the order of the sweep, so the backward's step 0 is the last in time.
struct Moment {
  int step, turn;
};

// Zero, which the compiler cannot know. What depends on it is computed anew at every moment, and so
// takes no register in between.
LSWM_DEVICE u32 fresh_zero(Moment when, const Sizes& sizes) {
  return (when.step + when.turn) & u32(sizes.turns >> 32);
}

struct Place {
  int seat;
  int feature;  // its first, in the head. Past the head's width, it computes on zeros.
  u32 head;
  i64 row;  // in turn 0
  int turns_with_row;
  u32 reversed_steps;  // in turn 0

  LSWM_DEVICE Place(const Sizes& sizes, u32 job, int seat, int feature)
      : seat(seat), feature(feature) {
    const u32 heads = sizes.heads, rows_per_turn = sizes.rows_per_turn;
    const u32 rows_per_job = turns_of(sizes) * rows_per_turn;
    head = job % heads;
    row = i64{job / heads} * rows_per_job + seat;
    const u32 rows_left = max(0LL, min(sizes.rows - row, i64{rows_per_job}));
    const int turns = kTakesTurns ? (rows_left + rows_per_turn - 1) / rows_per_turn : rows_left > 0;
    turns_with_row = seat < rows_per_turn ? turns : 0;
    reversed_steps = kReverses && has_row(0) ? sizes.reversal.steps_of(row, head, sizes.steps) : 0;
  }

  LSWM_DEVICE bool has_row(int turn) const { return turn < turns_with_row; }
};

// A thread's part of a state, or of its gradient: [rows, 5, heads · width].
class StateAccess {
 public:
  LSWM_DEVICE StateAccess(const Sizes& sizes, const Place& place, Moment when) {
    const int zero = fresh_zero(when, sizes), feature = place.feature + zero;
    const i64 row = place.row + (when.turn + zero) * sizes.rows_per_turn;
    field_ = sizes.heads * sizes.width;
    first_ = row * 5 * field_ + (place.head + zero) * sizes.width + feature;
    features_ = place.has_row(when.turn + zero) ? int(sizes.width) - feature : 0;
  }

  LSWM_DEVICE State<float> load(const float* state, int j) const {
    if (j >= features_) return {};
    const auto field = [&](int i) { return load_global(state + first_ + i * field_ + j); };
    return {field(0), field(1), field(2), field(3), field(4)};
  }

  LSWM_DEVICE void store(float* state, int j, const State<float>& value) const {
    const float fields[] = {value.h, value.c, value.q, value.k, value.v};
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      store_global_if(j < features_, state + first_ + i * field_ + j, fields[i]);
    }
  }

 private:
  i64 field_, first_;
  int features_;  // that the tensor has from the first on
};

}  // namespace lswm
