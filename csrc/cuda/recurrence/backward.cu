// The backward sweep, on transposed weights. It records each step's deltas on a tape, from which
// large matrix products make the weights' gradients afterwards.
#include "cuda/recurrence/carried.cuh"
#include "cuda/recurrence/tape.cuh"

using namespace lswm;

constexpr bool kClipped = CLIPPED;

struct BackwardCall {
  Sizes sizes;
  Workspace workspace;
  const float* output_gain;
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
  Commands::Ring commands;
  Inputs::Ring dy;
  RecordReader::Ring saved;
  Gain gain;
};
static_assert(sizeof(Shared) + kSharedTileBytes == SHARED_BYTES);

// What the tensors hold for one feature at one step. Past step 0, the record is the first state.
struct Fetched {
  Record record;
  float dy;
  Command command;
};

// What a thread carries into each phase, for one feature.
struct IntoOutput {
  Record record;
  float eo, eq, dc, dk, dv;
  Command command;
};
struct IntoCell {
  Fetched earlier;
  float dc, back_q, u;
  Command command;
};

// As `select`. With two features on one block, the compiler would branch, and write slopes twice.
LSWM_DEVICE State<float> choose(bool first, const State<float>& a, const State<float>& b) {
  if constexpr (!kControlled || kFeatures == 1 || COOPERATIVE || CLUSTER > 1)
    return select(first, a, b);
  const auto pick = [&](float x, float y) { return select_in_line(first, x, y); };
  return {pick(a.h, b.h), pick(a.c, b.c), pick(a.q, b.q), pick(a.k, b.k), pick(a.v, b.v)};
}

LSWM_DEVICE State<float> state_before(const Record& earlier, Command command) {
  return choose(command.resets(), default_state<float>(), earlier.state(false));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_backward(const BackwardCall call, float clip) {
  Shared& shared = *shared_memory<Shared>();
  const Sizes& sizes = call.sizes;
  const int steps = sizes.steps;
  shared.gain.set(call.output_gain);
  __syncthreads();
  Team team(shared.team, call.workspace, sizes);
  const Place& place = team.place;
  Commands commands(shared.commands, call.control, sizes, place);
  RecordReader records(shared.saved, call.saved, sizes, place);
  Inputs dys(shared.dy, call.dy, sizes, place);
  Outputs dxs(call.dx, sizes, place);
  Tape tape(call.tape, call.plane_stride, sizes, place);
  Carried<IntoOutput> into_output(call.workspace, sizes);
  Carried<IntoCell> into_cell(call.workspace, sizes);
  // The gradients that a step starts from. Only a held step needs them, and the end of the sweep.
  Kept<State<float>> start(call.workspace, sizes);

  const auto request = [&](Moment when) {
    commands.request(when);
    records.request(when);
    dys.request(when);
    commit_copies();
  };
#pragma unroll
  for (int n = 0; n < kLookahead; ++n) request({n, 0});

  const auto load_first_state = [&](Moment when) {
    LSWM_EACH_FEATURE(j) {
      records.set_first_state(j, StateAccess(sizes, place, when).load(call.first_state, j));
    }
  };

  // These belong to the step to come.
  Fetched earlier[kFeatures];
  HiddenSlopes<float> hidden[kFeatures];
  const auto fetch = [&](Moment when) {
    await_copies<kLookahead - 1>();
    if (COOPERATIVE && when.step == steps) load_first_state(when);
    LSWM_EACH_FEATURE(j) {
      earlier[j] = {records.read(when, j), dys.read(when, j), commands.read(when)};
    }
    request(ahead_of(when, sizes));
  };
  const auto find_hidden_slopes = [&] {
    LSWM_EACH_FEATURE(j) {
      const Record& record = earlier[j].record;
      hidden[j] = hidden_slopes(record[kAo], record[kC], record[kQ]);
    }
  };

  // As in the forward, the loop turns over in mid-step.
  const auto begin_step = [&](Moment when) {
    const Command command = earlier[0].command;
    Sent<kOutputPhase> deltas;
    LSWM_EACH_FEATURE(j) {
      State<float> d = start[j];
      // A NaN in the padding would be harmless, but a grid multiplies a NaN twice.
      d.h += shared.gain.get() * (COOPERATIVE && command.holds() ? 0.0f : earlier[j].dy);
      deltas[j][0] = hidden_backward(d, hidden[j]);
      deltas[j][1] = d.q;
      into_output[j] = {earlier[j].record, deltas[j][0], d.q, d.c, d.k, d.v, command};
    }
    team.send<kOutputPhase>(deltas);
    into_output.park(when.turn);
    if (command.holds() || when.step == steps) start.park(when.turn);
  };

  if (!COOPERATIVE) load_first_state({});
  each_turn(sizes, [&](int turn) {
    const StateAccess access(sizes, place, {0, turn});
    LSWM_EACH_FEATURE(j) start[j] = access.load(call.last_gradient, j);
    fetch({0, turn});
    find_hidden_slopes();
    begin_step({0, turn});
  });
  team.start();

  const auto output_phase = [&](Moment now) {
    into_output.restore(now.turn);
    const Command command = into_output[0].command;
    CellSlopes<float> slopes[kFeatures];
    Products r;
    team.multiply<kOutputPhase>(now, into_output, r, [&] {
      fetch({now.step + 1, now.turn});
      LSWM_EACH_FEATURE(j) {
        const Record& own = into_output[j].record;
        const float c_before = state_before(earlier[j].record, command).c;
        slopes[j] = cell_slopes(c_before, own[kAf], own[kAi], own[kK], own[kV]);
      }
      tape.write(now, command, kCell,
                 [&](int j) { return stored_cell(into_output[j].record[kC]); });
      tape.write(now, command, kWo, [&](int j) { return into_output[j].eo; });
      tape.write(now, command, kWq, [&](int j) { return into_output[j].eq; });
    });
    Sent<kCellPhase> deltas;
    LSWM_EACH_FEATURE(j) {
      const IntoOutput& own = into_output[j];
      State<float> d{0.0f, own.dc + r[j][kWo], 0.0f, own.dk, own.dv};
      const Deltas<float> e = cell_backward(d, slopes[j]);
      deltas[j][0] = e.k, deltas[j][1] = e.v, deltas[j][2] = e.f, deltas[j][3] = e.i;
      into_cell[j] = {earlier[j], d.c, r[j][kWq], own.record[kU], command};
    }
    team.send<kCellPhase>(deltas);
    into_cell.park(now.turn);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tape.write(now, command, matrix_at(i), [&](int j) { return deltas[j][i]; });
    }
  };

  const auto cell_phase = [&](Moment now) {
    into_cell.restore(now.turn);
    const Command command = into_cell[0].command;
    OperandSlopes<float> slopes[kFeatures];
    Products r;
    team.multiply<kCellPhase>(now, into_cell, r, [&] {
      Operands<float> in[kFeatures];
      LSWM_EACH_FEATURE(j) {
        earlier[j] = into_cell[j].earlier;
        const State<float> before = state_before(earlier[j].record, command);
        slopes[j] = operand_slopes(into_cell[j].u, before);
        in[j] = operands(into_cell[j].u, before);
      }
      tape.write(now, command, kInput, [&](int j) { return in[j].u; });
      tape.write(now, command, kForQ, [&](int j) { return in[j].q; });
      tape.write(now, command, kForK, [&](int j) { return in[j].k; });
      tape.write(now, command, kForV, [&](int j) { return in[j].v; });
      find_hidden_slopes();
    });
    if (command.holds()) start.restore(now.turn);
    float dx[kFeatures];
    LSWM_EACH_FEATURE(j) {
      State<float> d{0.0f, into_cell[j].dc};
      const Operands<float> back{r[j][kWf] + r[j][kWi], into_cell[j].back_q, r[j][kWk], r[j][kWv]};
      operands_backward(d, back, slopes[j]);
      dx[j] = choose(command.holds(), {}, d).h;
      if constexpr (kClipped) d = clamped(d, clip);
      start[j] = choose(command.holds(), start[j], choose(command.resets(), {}, d));
    }
    begin_step({now.step + 1, now.turn});  // past step 0, its results go unused
    LSWM_EACH_FEATURE(j) dxs.write(now, j, dx[j]);
  };

#pragma unroll 1
  for (int n = 0; n < steps; ++n) {
    dxs.advance(), tape.advance();
    team.begin_step();
    each_turn(sizes, [&](int turn) { output_phase({n, turn}); });
    each_turn(sizes, [&](int turn) { cell_phase({n, turn}); });
  }

  each_turn(sizes, [&](int turn) {
    start.restore(turn);
    const StateAccess access(sizes, place, {steps, turn});
    LSWM_EACH_FEATURE(j) access.store(call.first_gradient, j, start[j]);
  });
  await_copies<0>();  // the look past the end left copies in flight
  team.finish(steps);
}
