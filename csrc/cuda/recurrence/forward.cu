// The forward sweep. Weights and state stay on chip for all steps, and only operands move.
#include "cuda/recurrence/streams.cuh"
#include "cuda/recurrence/team.cuh"

using namespace lswm;

struct ForwardCall {
  Sizes sizes;
  Workspace workspace;
  const float* bias;
  const float* first_state;
  Sequence<const u32> control;
  Sequence<const Element> x;
  Sequence<Element> y;
  Sequence<Element> saved;
  float* last_state;
};

struct Shared {
  Team::Shared team;
  Controls::Ring controls;
  Inputs::Ring x;
};
static_assert(sizeof(Shared) + kSharedTileBytes == SHARED_BYTES);

LSWM_DEVICE void sweep(const ForwardCall& call, u32 job) {
  Shared& shared = *shared_memory<Shared>();
  const Sizes& sizes = call.sizes;
  const int steps = sizes.steps;
  Team team(shared.team, call.workspace, sizes, job);
  const Place& place = team.place;
  Controls controls(shared.controls, call.control, sizes, place);
  Inputs xs(shared.x, call.x, sizes, place);
  Outputs ys(call.y, sizes, place);
  Cursor<Element> saved(call.saved, sizes, place, place.feature * kSavedFields);

  const auto request = [&](int t, u32 slot) {
    controls.request(slot, t < steps);
    xs.request(slot, t < steps);
    commit_copies();
  };
#pragma unroll
  for (int t = 0; t < kLookahead; ++t) request(t, t);

  State<float> state[kFeatures];
  float b[kFeatures][kMatrices];
  LSWM_EACH_FEATURE(j) {
    state[j] = StateAccess(sizes, place).load(call.first_state, j);
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const i64 index = (place.head * kMatrices + m) * sizes.width + place.feature + j;
      b[j][m] = place.real(j) ? load_global(call.bias + index) : 0.0f;
    }
  }

  // Past the end, these are kRun and zeros.
  u32 control;
  float x[kFeatures];
  const auto fetch = [&](int t) {
    await_copies<kLookahead - 1>();
    const u32 slot = u32(t) % kLookahead;
    control = controls.read(slot);
    xs.read(slot, x);
    request(t + kLookahead, slot);
  };

  // The loop turns over in mid-step, where it must wait anyway, so the branch costs no time.
  bool held;
  Operands<float> in[kFeatures];
  const auto begin_step = [&] {
    held = control == kHold;
    Sent<kCellPhase> sent;
    LSWM_EACH_FEATURE(j) {
      state[j] = select(control == kReset, default_state<float>(), state[j]);
      in[j] = operands(mixed_input(held ? 0.0f : x[j], state[j]), state[j]);
      sent[j][0] = in[j].k, sent[j][1] = in[j].v, sent[j][2] = in[j].u;
    }
    team.send<kCellPhase>(sent);
  };

  fetch(0);
  begin_step();
#pragma unroll 1
  for (int t = 0; t < steps; ++t) {
    Products a;
    State<float> next[kFeatures];
    Sent<kOutputPhase> sent;
    team.multiply<kCellPhase>(t, a);
    LSWM_EACH_FEATURE(j) {
      a[j][kWf] += b[j][kWf];
      a[j][kWi] += b[j][kWi];
      next[j].k = a[j][kWk] + b[j][kWk];
      next[j].v = a[j][kWv] + b[j][kWv];
      next[j].c = next_cell(state[j].c, a[j][kWf], a[j][kWi], next[j].k, next[j].v);
      sent[j][0] = next[j].c / kCellOperandScale, sent[j][1] = in[j].q;
    }
    team.send<kOutputPhase>(sent);

    fetch(t + 1);
    team.multiply<kOutputPhase>(t, a);
    float y[kFeatures];
    Record records[kFeatures];
    LSWM_EACH_FEATURE(j) {
      const float ao = a[j][kWo] * kCellOperandScale + b[j][kWo];
      next[j].q = a[j][kWq] + b[j][kWq];
      next[j].h = next_hidden(ao, next[j].c, next[j].q);
      y[j] = held ? 0.0f : next[j].h;
      state[j] = select(held, state[j], next[j]);
      records[j] = Record::from(state[j], in[j].u, a[j][kWf], a[j][kWi], ao);
    }
    begin_step();  // after the last step, this changes nothing

    ys.write(y);
    auto* chunks = reinterpret_cast<Record::Chunk*>(saved.advance());
    LSWM_EACH_FEATURE(j) {
#pragma unroll
      for (const Record::Chunk& chunk : records[j].chunks) {
        store_global_if(saved.exists() && place.real(j), chunks++, chunk);
      }
    }
  }

  LSWM_EACH_FEATURE(j) StateAccess(sizes, place).store(call.last_state, j, state[j]);
  await_copies<0>();  // the look past the end left copies in flight
  team.finish(steps);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_forward(const ForwardCall call) {
  Team::each_job(call.sizes, [&](u32 job) { sweep(call, job); });
}
