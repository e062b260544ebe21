// Every gradient from four transforms of a window: z and g in, f ∗ z and f ⋆ g out.
//
// A team sums conj(Z)·G over its windows in order, in its own row of `sums`. z is cut to the
// positions that the window owns, so that each product counts once. The host asks for f ∗ z, or
// sets an activation, only where a window owns its whole row.
#pragma once

#include "cuda/conv/item.cuh"

namespace lswm::conv {

// Shared memory holds each team's cells, and then each team's Z while it works out G.
constexpr int kParkedAt = kTeams * RowFft::kSharedBytes;
static_assert(SHARED_BYTES ==
              kParkedAt + !PARKS_IN_MEMORY * kTeams * RowFft::kSize * sizeof(Complex));

// The running sum of conj(Z)·G. The largest transform fills the registers, and sums in memory.
class Correlation {
  Complex *sums_, *parking_;
  Points sum_ = {};

  LSWM_DEVICE SpectrumShare total(const Team& team) const {
    return {sums_, team.number(), team.thread};
  }

  LSWM_DEVICE SpectrumShare parked(const Team& team) const {
    if (PARKS_IN_MEMORY) return {parking_, team.number(), team.thread};
    return {shared_memory<Complex>() + kParkedAt / sizeof(Complex), team.index, team.thread};
  }

 public:
  // With PARKS_IN_MEMORY, Z does not fit the chip, and waits in the team's row of `parking`.
  LSWM_DEVICE explicit Correlation(Complex* sums, Complex* parking = nullptr)
      : sums_(sums), parking_(parking) {}

  // Writes what the registers hold, which is zero until the first `add`.
  LSWM_DEVICE void store(const Team& team) const { total(team).store(sum_); }

  // Moves what the registers hold to the sum in memory.
  LSWM_DEVICE void carry(const Team& team) {
    if (SUMS_IN_MEMORY) return;
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair before = load_global(total(team).pair(j));
      store_global(total(team).pair(j), {{before.at[0] + sum_[j], before.at[1] + sum_[j + 1]}});
      sum_[j] = sum_[j + 1] = {};
    }
  }

  LSWM_DEVICE void park(const Team& team, const Points& z) const {
    PARKS_IN_MEMORY ? parked(team).store(z) : parked(team).park(z);
  }

  // Returns this thread's share of Σ Re(conj(Z)·G), which is M times Σ z·g.
  LSWM_DEVICE float add(const Team& team, const Points& g) {
    float overlap = 0;
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair z =
          PARKS_IN_MEMORY ? load_global(parked(team).pair(j)) : load_shared(parked(team).pair(j));
      ComplexPair sum =
          SUMS_IN_MEMORY ? load_global(total(team).pair(j)) : ComplexPair{{sum_[j], sum_[j + 1]}};
      sum.at[0] = multiply_add(conjugate(z.at[0]), g[j], sum.at[0]);
      sum.at[1] = multiply_add(conjugate(z.at[1]), g[j + 1], sum.at[1]);
      overlap = fmaf(z.at[0].re, g[j].re, fmaf(z.at[0].im, g[j].im, overlap));
      overlap = fmaf(z.at[1].re, g[j + 1].re, fmaf(z.at[1].im, g[j + 1].im, overlap));
      if (SUMS_IN_MEMORY) {
        store_global(total(team).pair(j), sum);
      } else {
        sum_[j] = sum.at[0];
        sum_[j + 1] = sum.at[1];
      }
    }
    return overlap;
  }
};

// `output` takes σ(a), and `du` and `dpre_gate` both take f ⋆ g. Any of them may be absent.
// `output` may be z itself, and `du` may be g.
struct BackwardRows {
  Gated<ELEMENT> z;
  Gated<G_ELEMENT> g;
  Gated<ELEMENT> output, du, dpre_gate;
  const float* bias;
};

// One item's share of the gradients. `df` is read only if `needs_df`. Each thread's share of
// M·Σ z·g goes to keep_overlap(item, share), and its share of Σ g to keep_sum(item, share).
template <class KeepOverlap, class KeepSum>
LSWM_DEVICE void differentiate(const Item& item, const u32& items, Complex* spectra,
                               const OwnSkips& skips, const BackwardRows& rows, Correlation& df,
                               bool needs_df, KeepOverlap keep_overlap, KeepSum keep_sum) {
  const bool needs_a = kActivated || rows.output.rows.data;
  const bool needs_dz = rows.du.rows.data || rows.dpre_gate.rows.data;
  Points x;
  item.window().prefetch(rows.g, item.team().thread);
  if (needs_df || needs_a) {
    item.window().load<true>(x, rows.z);
    item.team().fft.forward<RowWindow::kReal>(x);
    if (needs_df) df.park(item.after(1).team(), x);
    if (needs_a) {
      item.after(1).multiply<false>(x, spectra, skips);
      item.after(1).team().fft.inverse(x);
      add_bias(item.after(2).window(), x, rows.bias);
      if (rows.output.rows.data) {
        item.after(2).window().store(x, rows.output, [](float a) { return activate(a).value; });
      }
    } else {
      item.team().fft.release();
    }
  }
  if (kBiased || needs_df || needs_dz) {
    item.after(2).next_window(items).prefetch(rows.z, item.after(2).team().thread);
    if constexpr (kActivated) {
      RowWindow::each_value(x, [](float& a) { a = activate(a).slope; });
      item.after(2).window().load<true, true>(x, rows.g);
    } else {
      item.after(2).window().load(x, rows.g);
    }
    if (kBiased) {
      float sum = 0;
      RowWindow::each_value(x, [&](float g) { sum += g; });
      keep_sum(item.after(2), sum);
    }
    item.after(2).team().fft.forward<RowWindow::kReal>(x);
    if (needs_df) keep_overlap(item.after(3), df.add(item.after(3).team(), x));
    if (needs_dz) {
      item.after(3).multiply<true>(x, spectra, skips);
      item.after(3).team().fft.inverse(x);
      if (rows.du.rows.data) item.after(4).window().store(x, rows.du);
      if (rows.dpre_gate.rows.data) item.after(4).window().store(x, rows.dpre_gate);
    } else {
      item.team().fft.release();
    }
  }
}

}  // namespace lswm::conv
