// The backward sweep, on transposed weights. It records each step's deltas on a tape, from which
// large matrix products make the weights' gradients afterwards.
#include "cuda/recurrence/tape.cuh"
#include "cuda/recurrence/team.cuh"

using namespace lswm;

constexpr bool kClipped = CLIPPED;

struct BackwardCall {
  Sizes sizes;
  Workspace workspace;
  const float* first_state;
  const float* last_gradient;
  Sequence<const u32> control;
  Sequence<const Element> saved;
  Sequence<const Element> dy;
  Sequence<Element> dx;
  Sequence<Element> tape;
  i64 plane_stride;  // of the tape, in bytes
  float* first_gradient;
};

struct Shared {
  Team::Shared team;
  Controls::Ring controls;
  Inputs::Ring dy;
  Records::Ring saved;
};
static_assert(sizeof(Shared) + kSharedTileBytes == SHARED_BYTES);

LSWM_DEVICE void sweep(const BackwardCall& call, float clip, u32 job) {
  Shared& shared = *shared_memory<Shared>();
  const Sizes& sizes = call.sizes;
  const int steps = sizes.steps;
  Team team(shared.team, call.workspace, sizes, job);
  const Place& place = team.place;
  Controls controls(shared.controls, call.control, sizes, place);
  Records records(shared.saved, call.saved, sizes, place);
  Inputs dys(shared.dy, call.dy, sizes, place);
  Outputs dxs(call.dx, sizes, place);
  Tape tape(call.tape, call.plane_stride, sizes, place);

  // n counts steps from the last one.
  const auto request = [&](int n, u32 slot) {
    controls.request(slot, n < steps);
    records.request(slot, n < steps);
    dys.request(slot, n < steps);
    commit_copies();
  };
#pragma unroll
  for (int n = 0; n < kLookahead; ++n) request(n, n);

  State<float> d[kFeatures];  // the carried gradients; a held step leaves them as they are
  LSWM_EACH_FEATURE(j) {
    d[j] = StateAccess(sizes, place).load(call.last_gradient, j);
    records.set_first_state(j, StateAccess(sizes, place).load(call.first_state, j));
  }

  // A step needs its own record and the state before it, so these belong to the step to come.
  // Past step 0 the record is the first state.
  Record earlier[kFeatures];
  u32 control;
  float dy[kFeatures];
  const auto record = [&](int n, int j) {
    return records.read(n < steps ? u32(n) % kLookahead : Records::kFirstState, j);
  };
  const auto fetch = [&](int n) {
    const u32 slot = u32(n) % kLookahead;
    LSWM_EACH_FEATURE(j) earlier[j] = record(n, j);
    control = controls.read(slot);
    dys.read(slot, dy);
    request(n + kLookahead, slot);
  };

  // As in the forward, the loop turns over in mid-step.
  Sent<kOutputPhase> output_deltas;
  State<float> working[kFeatures];
  const auto begin_step = [&] {
    LSWM_EACH_FEATURE(j) {
      State<float>& e = working[j] = d[j];
      e.h += dy[j];
      output_deltas[j][0] = hidden_backward(e, earlier[j][kAo], earlier[j][kC], earlier[j][kQ]);
      output_deltas[j][1] = e.q;
    }
    team.send<kOutputPhase>(output_deltas);
  };

  await_copies<kLookahead - 1>();
  fetch(0);
  begin_step();
#pragma unroll 1
  for (int n = 0; n < steps; ++n) {
    const bool held = control == kHold, reset = control == kReset;
    Record now[kFeatures];
    float c_before[kFeatures];
    await_copies<kLookahead - 1>();
    LSWM_EACH_FEATURE(j) {
      now[j] = earlier[j];
      c_before[j] = record(n + 1, j).state(reset).c;
      d[j] = select(held, d[j], working[j]);
    }
    tape.begin_step(held);
    tape.write(kWo, [&](int j) { return output_deltas[j][0]; });
    tape.write(kWq, [&](int j) { return output_deltas[j][1]; });
    tape.write(kCell, [&](int j) { return stored_cell(now[j][kC]); });
    tape.write(kInput, [&](int j) { return now[j][kU]; });

    Products r;
    Sent<kCellPhase> deltas;
    team.multiply<kOutputPhase>(n, r);
    LSWM_EACH_FEATURE(j) {
      State<float> next = d[j];
      next.c += r[j][kWo];
      const Record& own = now[j];
      const Deltas<float> e =
          cell_backward(next, c_before[j], own[kAf], own[kAi], own[kK], own[kV]);
      deltas[j][0] = e.k, deltas[j][1] = e.v, deltas[j][2] = e.f, deltas[j][3] = e.i;
      d[j] = select(held, d[j], next);
    }
    team.send<kCellPhase>(deltas);

    fetch(n + 1);
    const auto before = [&](int j) { return earlier[j].state(reset); };
#pragma unroll
    for (int i = 0; i < 4; ++i) tape.write(matrix_at(i), [&](int j) { return deltas[j][i]; });
    tape.write(kForQ, [&](int j) { return operands(now[j][kU], before(j)).q; });
    tape.write(kForK, [&](int j) { return operands(now[j][kU], before(j)).k; });
    tape.write(kForV, [&](int j) { return operands(now[j][kU], before(j)).v; });

    team.multiply<kCellPhase>(n, r);
    float dx[kFeatures];
    LSWM_EACH_FEATURE(j) {
      State<float> next = d[j];
      const Operands<float> back{r[j][kWf] + r[j][kWi], r[j][kWq], r[j][kWk], r[j][kWv]};
      operands_backward(next, back, now[j][kU], before(j));
      dx[j] = held ? 0.0f : next.h;
      if constexpr (kClipped) next = clamped(next, clip);
      d[j] = select(held, d[j], select(reset, {}, next));
    }
    begin_step();  // past step 0, its results go unused
    dxs.write(dx);
  }

  LSWM_EACH_FEATURE(j) StateAccess(sizes, place).store(call.first_gradient, j, d[j]);
  await_copies<0>();  // the look past the end left copies in flight
  team.finish(steps);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_backward(const BackwardCall call, float clip) {
  Team::each_job(call.sizes, [&](u32 job) { sweep(call, clip, job); });
}
