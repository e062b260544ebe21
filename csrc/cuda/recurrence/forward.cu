// The forward sweep. Weights and state stay in registers; only operands cross shared memory.
#include "cuda/recurrence/products.cuh"
#include "cuda/recurrence/streams.cuh"

using namespace lswm;

struct Shared {
  Exchange<3> wide;    // u ss(k'), u ss(v'), u
  Exchange<2> narrow;  // c, u ss(q')
  Controls::Ring controls;
  Inputs::Ring x;
};
static_assert(sizeof(Shared) + Weights::kSharedBytes == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    lswm_forward(Sizes sizes, PackedWeights packed, const float* bias, const float* first_state,
                 Sequence<const u32> control_tensor, Sequence<const Element> x_tensor,
                 Sequence<Element> y_tensor, Sequence<Element> saved_tensor, float* last_state) {
  Shared& shared = *shared_memory<Shared>();
  const Place place(sizes);
  const int steps = sizes.steps;
  Controls controls(shared.controls, control_tensor, sizes, place);
  Inputs xs(shared.x, x_tensor, sizes, place);
  Outputs ys(y_tensor, sizes, place);
  Cursor<Element> saved(saved_tensor, sizes, place, place.feature * kSavedFields);

  const auto request = [&](int t, u32 slot) {
    controls.request(slot, t < steps);
    xs.request(slot, t < steps);
    commit_copies();
  };
#pragma unroll
  for (int t = 0; t < kLookahead; ++t) request(t, t);

  const Weights weights(packed, &shared + 1, place);
  State<float> state[kFeatures];
  float b[kFeatures][kMatrices];
  LSWM_EACH_FEATURE(j) {
    state[j] = StateAccess(sizes, place).load(first_state, j);
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      const i64 index = (place.head * kMatrices + m) * sizes.width + place.feature + j;
      b[j][m] = place.real(j) ? load_global(bias + index) : 0.0f;
    }
  }
  shared.wide.mailbox.open();
  shared.narrow.mailbox.open();
  sync_team();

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

  // The loop turns over at a barrier, in mid-step. The compiler can then work out the softsigns for
  // the next step while this step's products are under way.
  bool held;
  Operands<float> in[kFeatures];
  const auto begin_step = [&] {
    held = control == kHold;
    LSWM_EACH_FEATURE(j) {
      state[j] = select(control == kReset, default_state<float>(), state[j]);
      in[j] = operands(mixed_input(held ? 0.0f : x[j], state[j]), state[j]);
      shared.wide.send(place, j, {in[j].k, in[j].v, in[j].u});
    }
  };

  fetch(0);
  begin_step();
#pragma unroll 1
  for (int t = 0; t < steps; ++t) {
    Products a;
    State<float> next[kFeatures];
    multiply_wide(weights, shared.wide, t, place, a);
    LSWM_EACH_FEATURE(j) {
      a[j][kWf] += b[j][kWf];
      a[j][kWi] += b[j][kWi];
      next[j].k = a[j][kWk] + b[j][kWk];
      next[j].v = a[j][kWv] + b[j][kWv];
      next[j].c = next_cell(state[j].c, a[j][kWf], a[j][kWi], next[j].k, next[j].v);
      shared.narrow.send(place, j, {next[j].c, in[j].q});
    }

    fetch(t + 1);
    multiply_narrow(weights, shared.narrow, t, place, a);
    float y[kFeatures];
    Record records[kFeatures];
    LSWM_EACH_FEATURE(j) {
      const float ao = a[j][kWo] + b[j][kWo];
      next[j].q = a[j][kWq] + b[j][kWq];
      next[j].h = next_hidden(ao, next[j].c, next[j].q);
      y[j] = held ? 0.0f : next[j].h;
      const State<float>& s = state[j] = select(held, state[j], next[j]);
      records[j] = Record::from({s.c, s.q, s.k, s.v, in[j].u, a[j][kWf], a[j][kWi], ao});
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

  LSWM_EACH_FEATURE(j) StateAccess(sizes, place).store(last_state, j, state[j]);
  // The look past the end left copies and operands in flight, which must land before the exit.
  await_copies<0>();
  if constexpr (CLUSTER > 1) shared.wide.mailbox.await(steps);
  sync_team();
}
