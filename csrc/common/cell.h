// The arithmetic of one LSWM step, between its matrix products, for the CPU and CUDA kernels.
//
// V is a float or a vector of them. Before including this, declare for each V in use
//   V lswm::damping(V a)   // 1 / (1 + |a|)
#pragma once

#ifdef __CUDACC__
#define LSWM_CELL    \
  template <class V> \
  __device__ __forceinline__
#else
#define LSWM_CELL    \
  template <class V> \
  inline __attribute__((always_inline))
#endif

namespace lswm {

enum Control : unsigned char { kRun, kReset, kHold };
enum Matrix { kWf, kWi, kWq, kWk, kWv, kWo, kMatrices };
enum Saved { kC, kQ, kK, kV, kU, kAf, kAi, kAo, kSavedFields };

template <class V>
struct State {
  V h, c, q, k, v;
};

// What the first matrix phase multiplies: u by Wf and Wi, the others by Wq, Wk and Wv.
template <class V>
struct Operands {
  V u, q, k, v;
};

// A delta is the loss's gradient by one matrix's result. These are the first phase's.
template <class V>
struct Deltas {
  V f, i, q, k, v;
};

// An activation at one point. Its two members share a reciprocal; an unused one costs nothing.
template <class V>
struct Activation {
  V value, slope;
};

LSWM_CELL Activation<V> softsign(V a) {
  const V r = damping(a);
  return {a * r, r * r};
}

// (softsign(a) + 1) / 2, by its distance from 0 or 1. A forget gate near 1 is applied thousands of
// times, and this form keeps the reciprocal's error out of it.
LSWM_CELL Activation<V> gate(V a) {
  const V r = damping(a), distance = 0.5f * r;
  return {a < 0.0f ? distance : 1.0f - distance, distance * r};
}

LSWM_CELL State<V> default_state() { return {V{}, V{}, V{} + 1.0f, V{} + 1.0f, V{} + 1.0f}; }

// Forward, in the order of a step.

LSWM_CELL V mixed_input(V x, const State<V>& before) {
  return x + before.h + softsign(before.c).value;
}

LSWM_CELL Operands<V> operands(V u, const State<V>& before) {
  return {u, u * softsign(before.q).value, u * softsign(before.k).value,
          u * softsign(before.v).value};
}

LSWM_CELL V next_cell(V c_before, V af, V ai, V k, V v) {
  return gate(af).value * c_before + gate(ai).value * k * v;
}

LSWM_CELL V next_hidden(V ao, V c, V q) { return gate(ao).value * softsign(c * q).value; }

// Backward, in the order of a step. Each part is linear in the carried gradients `d`, which it
// updates in place. Its slopes need only saved values, so a kernel can find them while it waits.

template <class V>
struct HiddenSlopes {
  V by_ao, by_c, by_q;
};

LSWM_CELL HiddenSlopes<V> hidden_slopes(V ao, V c, V q) {
  const Activation<V> o = gate(ao), z = softsign(c * q);
  const V by_product = o.value * z.slope;
  return {z.value * o.slope, by_product * q, by_product * c};
}

// Through h, with dy already added to d.h. Returns eo; the caller then adds Woᵀ eo to d.c.
LSWM_CELL V hidden_backward(State<V>& d, const HiddenSlopes<V>& slopes) {
  d.q += d.h * slopes.by_q;
  d.c += d.h * slopes.by_c;
  return d.h * slopes.by_ao;
}

template <class V>
struct CellSlopes {
  V by_c, by_af, by_ai, by_k, by_v;
};

LSWM_CELL CellSlopes<V> cell_slopes(V c_before, V af, V ai, V k, V v) {
  const Activation<V> f = gate(af), i = gate(ai);
  return {f.value, c_before * f.slope, k * i.slope * v, i.value * v, i.value * k};
}

// Through c. Leaves in d.c the share that passes the forget gate.
LSWM_CELL Deltas<V> cell_backward(State<V>& d, const CellSlopes<V>& slopes) {
  const V dc = d.c;
  d.c = dc * slopes.by_c;
  return {dc * slopes.by_af, dc * slopes.by_ai, d.q, d.k + dc * slopes.by_k,
          d.v + dc * slopes.by_v};
}

template <class V>
struct OperandSlopes {
  V q_by_u, k_by_u, v_by_u, u_by_c, by_q, by_k, by_v;
};

LSWM_CELL OperandSlopes<V> operand_slopes(V u, const State<V>& before) {
  const Activation<V> q = softsign(before.q), k = softsign(before.k), v = softsign(before.v);
  return {q.value,     k.value,     v.value,    softsign(before.c).slope,
          u * q.slope, u * k.slope, u * v.slope};
}

// Through the operands, given r = {Wfᵀ ef + Wiᵀ ei, Wqᵀ eq, Wkᵀ ek, Wvᵀ ev}. Leaves dx in d.h.
LSWM_CELL void operands_backward(State<V>& d, const Operands<V>& r,
                                 const OperandSlopes<V>& slopes) {
  d.h = r.u + r.q * slopes.q_by_u + r.k * slopes.k_by_u + r.v * slopes.v_by_u;
  d.c += d.h * slopes.u_by_c;
  d.q = r.q * slopes.by_q;
  d.k = r.k * slopes.by_k;
  d.v = r.v * slopes.by_v;
}

// Comparisons, because min and max would swallow a NaN.
LSWM_CELL V clamped(V a, V limit) { return a > limit ? limit : a < -limit ? -limit : a; }

LSWM_CELL State<V> clamped(const State<V>& d, V limit) {
  return {clamped(d.h, limit), clamped(d.c, limit), clamped(d.q, limit), clamped(d.k, limit),
          clamped(d.v, limit)};
}

}  // namespace lswm
