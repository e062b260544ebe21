// The forward sweep. Weights and state stay on chip for all steps, and only operands move.
#include "cuda/recurrence/carried.cuh"
#include "cuda/recurrence/streams.cuh"

using namespace lswm;

struct ForwardCall {
  Sizes sizes;
  Workspace workspace;
  const float* bias;
  const float* output_gain;
  const float* first_state;
  Sequence<const u32> control;
  Sequence<const Element> x;
  Sequence<Element> y;
  Sequence<Element> saved;
  float* last_state;
};

struct Shared {
  Team::Shared team;
  Commands::Ring commands;
  Inputs::Ring x;
  Gain gain;
};
static_assert(sizeof(Shared) + kSharedTileBytes == SHARED_BYTES);

// What a thread carries into each phase, for one feature.
struct IntoCell {
  float c, q, u;
  Command command;
};
struct IntoOutput {
  float c, k, v, u, af, ai;
  Command command;
};

// A step's first operands are u = h + drive, and u times two factors. Only h arrives late.
struct Outlook {
  float drive, k_factor, v_factor;

  LSWM_DEVICE static Outlook of(float x, Command command, State<float> before) {
    before = select(command.resets(), default_state<float>(), before);
    const Operands<float> factors = operands(1.0f, before);
    return {(command.holds() ? 0.0f : x) + softsign(before.c).value, factors.k, factors.v};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_forward(const ForwardCall call) {
  Shared& shared = *shared_memory<Shared>();
  const Sizes& sizes = call.sizes;
  const int steps = sizes.steps;
  shared.gain.set(call.output_gain);  // the team meets before the first y
  Team team(shared.team, call.workspace, sizes);
  const Place& place = team.place;
  Commands commands(shared.commands, call.control, sizes, place);
  Inputs xs(shared.x, call.x, sizes, place);
  Outputs ys(call.y, sizes, place);
  RecordWriter saved(call.saved, sizes, place);
  Carried<IntoCell> into_cell(call.workspace, sizes);
  Carried<IntoOutput> into_output(call.workspace, sizes);
  // The state that a step starts from. Only a held step needs all of it, and the end of the sweep.
  Kept<State<float>> start(call.workspace, sizes);

  const auto request = [&](Moment when) {
    commands.request(when);
    xs.request(when);
    commit_copies();
  };
#pragma unroll
  for (int t = 0; t < kLookahead; ++t) request({t, 0});

  float b[kFeatures][kMatrices];
  LSWM_EACH_FEATURE(j) {
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const i64 index = (place.head * kMatrices + m) * sizes.width + place.feature + j;
      b[j][m] = place.feature + j < sizes.width ? load_global(call.bias + index) : 0.0f;
    }
  }

  // These belong to the step to come. Past the end, its command is to run and its input is zero.
  Command command;
  Outlook outlook[kFeatures];
  State<float> state[kFeatures];
  const auto look_at = [&](Moment when) {
    await_copies<kLookahead - 1>();
    command = commands.read(when);
    LSWM_EACH_FEATURE(j) outlook[j] = Outlook::of(xs.read(when, j), command, state[j]);
    request(ahead_of(when, sizes));
  };

  // The loop turns over in mid-step, where it must wait anyway.
  const auto begin_step = [&](Moment when) {
    Sent<kCellPhase> sent;
    LSWM_EACH_FEATURE(j) {
      const State<float> before = select(command.resets(), default_state<float>(), state[j]);
      const float u = before.h + outlook[j].drive;
      sent[j][0] = u * outlook[j].k_factor, sent[j][1] = u * outlook[j].v_factor, sent[j][2] = u;
      into_cell[j] = {before.c, before.q, u, command};
      start[j] = before;
    }
    team.send<kCellPhase>(sent);
    into_cell.park(when.turn);
    if (command.holds() || when.step == steps) start.park(when.turn);
  };

  each_turn(sizes, [&](int turn) {
    const StateAccess access(sizes, place, {0, turn});
    LSWM_EACH_FEATURE(j) state[j] = access.load(call.first_state, j);
    look_at({0, turn});
    begin_step({0, turn});
  });
  team.start();

  const auto cell_phase = [&](Moment now) {
    into_cell.restore(now.turn);
    Products a;
    Sent<kOutputPhase> sent;
    team.multiply<kCellPhase>(now, into_cell, a, [&] {
      LSWM_EACH_FEATURE(j) sent[j][1] = into_cell[j].u * softsign(into_cell[j].q).value;
    });
    LSWM_EACH_FEATURE(j) {
      const float af = a[j][kWf] + b[j][kWf], ai = a[j][kWi] + b[j][kWi];
      const float k = a[j][kWk] + b[j][kWk], v = a[j][kWv] + b[j][kWv];
      into_output[j] = {next_cell(into_cell[j].c, af, ai, k, v),
                        k,
                        v,
                        into_cell[j].u,
                        af,
                        ai,
                        into_cell[j].command};
      sent[j][0] = into_output[j].c / kCellOperandScale;
    }
    team.send<kOutputPhase>(sent);
    into_output.park(now.turn);
  };

  const auto output_phase = [&](Moment now) {
    into_output.restore(now.turn);
    const Moment next{now.step + 1, now.turn};
    const bool held = into_output[0].command.holds();
    Products a;
    team.multiply<kOutputPhase>(now, into_output, a, [&] {
      if (held) start.restore(now.turn);
      LSWM_EACH_FEATURE(j) {
        const IntoOutput& own = into_output[j];
        state[j] = select(held, start[j], {0.0f, own.c, 0.0f, own.k, own.v});
      }
      look_at(next);
    });
    float y[kFeatures];
    Record records[kFeatures];
    LSWM_EACH_FEATURE(j) {
      const IntoOutput& own = into_output[j];
      const float ao = a[j][kWo] * kCellOperandScale + b[j][kWo], q = a[j][kWq] + b[j][kWq];
      const float h = next_hidden(ao, own.c, q);
      y[j] = held ? 0.0f : shared.gain.get() * h;
      state[j] = select(held, state[j], {h, own.c, q, own.k, own.v});
      records[j] = Record::from(state[j], own.u, own.af, own.ai, ao);
    }
    begin_step(next);  // after the last step, this changes nothing

    LSWM_EACH_FEATURE(j) ys.write(now, j, y[j]), saved.write(now, j, records[j]);
  };

#pragma unroll 1
  for (int t = 0; t < steps; ++t) {
    ys.advance(), saved.advance();
    team.begin_step();
    each_turn(sizes, [&](int turn) { cell_phase({t, turn}); });
    each_turn(sizes, [&](int turn) { output_phase({t, turn}); });
  }

  each_turn(sizes, [&](int turn) {
    start.restore(turn);
    const StateAccess access(sizes, place, {steps, turn});
    LSWM_EACH_FEATURE(j) access.store(call.last_state, j, start[j]);
  });
  await_copies<0>();  // the look past the end left copies in flight
  team.finish(steps);
}
