// Which row and features a thread carries through time.
//
// A job is all steps of a few rows of one head, and a team is the threads that run it. The rows of
// a job sit in the team's seats.
#pragma once

#include "cuda/recurrence/settings.cuh"

// Unrolled, so that arrays by feature stay in registers.
#define LSWM_EACH_FEATURE(j) _Pragma("unroll") for (int j = 0; j < kFeatures; ++j)

namespace lswm {

constexpr int kFeatures = FEATURES;  // per thread, adjacent
constexpr int kSeats = SEATS;
constexpr bool kBackward = BACKWARD;

// In the forward, Wf and Wi share their operand.
template <Phase kPhase>
constexpr int kOperandsIn = kPhase == kCellPhase ? 3 + kBackward : 2;

// A thread's entries of a phase's operands, and of the six matrices' results.
template <Phase kPhase>
using Sent = float[kFeatures][kOperandsIn<kPhase>];
using Products = float[kFeatures][kMatrices];

struct Sizes {
  i64 rows, steps, heads, width, rows_per_job, jobs;
};

struct Place {
  int seat;
  int feature;  // its first, in the head
  i64 row, head;
  bool has_row;
  // How many of its features the tensors have. It computes the others too, on zeros.
  int real_features;

  LSWM_DEVICE Place(const Sizes& sizes, u32 job, int seat, int feature)
      : seat(seat), feature(feature) {
    const u32 heads = sizes.heads;
    head = job % heads;
    row = job / heads * sizes.rows_per_job + seat;
    has_row = seat < sizes.rows_per_job && row < sizes.rows;
    real_features = has_row ? max(0, min(int(sizes.width) - feature, kFeatures)) : 0;
  }

  LSWM_DEVICE bool real(int j) const { return j < real_features; }
};

// A thread's part of a state, or of its gradient: [rows, 5, heads · width].
class StateAccess {
 public:
  LSWM_DEVICE StateAccess(const Sizes& sizes, const Place& place)
      : place_(place),
        field_(sizes.heads * sizes.width),
        first_(place.row * 5 * field_ + place.head * sizes.width + place.feature) {}

  LSWM_DEVICE State<float> load(const float* state, int j) const {
    if (!place_.real(j)) return {};
    const auto field = [&](int i) { return load_global(state + first_ + i * field_ + j); };
    return {field(0), field(1), field(2), field(3), field(4)};
  }

  LSWM_DEVICE void store(float* state, int j, const State<float>& value) const {
    const float fields[] = {value.h, value.c, value.q, value.k, value.v};
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      store_global_if(place_.real(j), state + first_ + i * field_ + j, fields[i]);
    }
  }

 private:
  const Place& place_;
  i64 field_, first_;
};

}  // namespace lswm
