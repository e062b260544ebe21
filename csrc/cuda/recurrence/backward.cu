// The backward sweep, on transposed weights. It records errors and operands on a tape, from which
// large matrix products make the weights' gradients afterwards.
#include "cuda/recurrence/products.cuh"
#include "cuda/recurrence/tape.cuh"

using namespace lswm;

constexpr bool kClipped = CLIPPED;

struct Shared {
  Exchange<4> wide;    // ek, ev, ef, ei
  Exchange<2> narrow;  // eo, eq
  Controls::Ring controls;
  Inputs::Ring dy;
  Records::Ring saved;
};
static_assert(sizeof(Shared) + Weights::kSharedBytes == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_backward(Sizes sizes, PackedWeights packed, const float* first_state,
                  const float* last_gradient, Sequence<const u32> control_tensor,
                  Sequence<const Element> saved_tensor, Sequence<const Element> dy_tensor,
                  Sequence<Element> dx_tensor, TapePlanes planes, float* first_gradient,
                  float clip) {
  Shared& shared = *shared_memory<Shared>();
  const Place place(sizes);
  const int steps = sizes.steps;
  Controls controls(shared.controls, control_tensor, sizes, place);
  Records records(shared.saved, saved_tensor, sizes, place);
  Inputs dys(shared.dy, dy_tensor, sizes, place);
  Outputs dxs(dx_tensor, sizes, place);
  Tape tape(planes, sizes, place);

  // n counts steps from the last one.
  const auto request = [&](int n, u32 slot) {
    controls.request(slot, n < steps);
    records.request(slot, n < steps);
    dys.request(slot, n < steps);
    commit_copies();
  };
#pragma unroll
  for (int n = 0; n < kLookahead; ++n) request(n, n);

  const Weights weights(packed, &shared + 1, place);
  State<float> carried[kFeatures];
  LSWM_EACH_FEATURE(j) {
    carried[j] = StateAccess(sizes, place).load(last_gradient, j);
    records.set_first_state(j, StateAccess(sizes, place).load(first_state, j));
  }
  shared.wide.mailbox.open();
  shared.narrow.mailbox.open();
  sync_team();

  // A step needs its own record and the state before it, so these belong to the step to come.
  Record earlier[kFeatures];
  u32 control;
  float dy[kFeatures];
  const auto fetch = [&](int n) {
    await_copies<kLookahead - 1>();
    const u32 slot = u32(n) % kLookahead;
    const u32 record = n < steps ? slot : Records::kFirstState;
    LSWM_EACH_FEATURE(j) earlier[j] = records.read(record, j);
    control = controls.read(slot);
    dys.read(slot, dy);
    request(n + kLookahead, slot);
  };

  // As in the forward, the loop turns over at a barrier, in mid-step.
  Record now[kFeatures];
  State<float> d[kFeatures];  // a working copy, since a held step leaves `carried` as it is
  float eo[kFeatures];
  const auto begin_step = [&] {
    LSWM_EACH_FEATURE(j) {
      now[j] = earlier[j];
      d[j] = carried[j];
      d[j].h += dy[j];
      eo[j] = hidden_backward(d[j], now[j][kAo], now[j][kC], now[j][kQ]);
      shared.narrow.send(place, j, {eo[j], d[j].q});
    }
  };

  fetch(0);
  begin_step();
#pragma unroll 1
  for (int n = 0; n < steps; ++n) {
    const bool held = control == kHold, reset = control == kReset;
    Products r;
    fetch(n + 1);
    multiply_narrow(weights, shared.narrow, n, place, r);
    tape.begin_step(held);
    tape.error(kWo, [&](int j) { return eo[j]; });
    tape.error(kWq, [&](int j) { return d[j].q; });
    tape.operand(kCell, [&](int j) { return now[j][kC]; });
    tape.operand(kInput, [&](int j) { return now[j][kU]; });
    State<float> before[kFeatures];
    Errors<float> e[kFeatures];
    LSWM_EACH_FEATURE(j) {
      const Record &s = earlier[j], &own = now[j];
      before[j] = select(reset, default_state<float>(), {0.0f, s[kC], s[kQ], s[kK], s[kV]});
      d[j].c += r[j][kWo];
      e[j] = cell_backward(d[j], before[j].c, own[kAf], own[kAi], own[kK], own[kV]);
      shared.wide.send(place, j, {e[j].k, e[j].v, e[j].f, e[j].i});
    }

    multiply_wide(weights, shared.wide, n, place, r);
    tape.error(kWf, [&](int j) { return e[j].f; });
    tape.error(kWi, [&](int j) { return e[j].i; });
    tape.error(kWk, [&](int j) { return e[j].k; });
    tape.error(kWv, [&](int j) { return e[j].v; });
    tape.operand(kForQ, [&](int j) { return operands(now[j][kU], before[j]).q; });
    tape.operand(kForK, [&](int j) { return operands(now[j][kU], before[j]).k; });
    tape.operand(kForV, [&](int j) { return operands(now[j][kU], before[j]).v; });
    float dx[kFeatures];
    LSWM_EACH_FEATURE(j) {
      const Operands<float> back{r[j][kWf] + r[j][kWi], r[j][kWq], r[j][kWk], r[j][kWv]};
      operands_backward(d[j], back, now[j][kU], before[j]);
      dx[j] = held ? 0.0f : d[j].h;
      if constexpr (kClipped) d[j] = clamped(d[j], clip);
      carried[j] = select(held, carried[j], select(reset, {}, d[j]));
    }
    begin_step();  // past step 0, its results go unused
    dxs.write(dx);
  }

  LSWM_EACH_FEATURE(j) StateAccess(sizes, place).store(first_gradient, j, carried[j]);
  // As in the forward, what is in flight must land before the exit.
  await_copies<0>();
  if constexpr (CLUSTER > 1) shared.narrow.mailbox.await(steps);
  sync_team();
}
