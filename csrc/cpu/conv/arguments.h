// The arguments of either direction, and what a call has to compute for them.
#pragma once

#include <array>

#include "conv.h"

namespace lswm::conv {

enum class Direction { kForward, kBackward };

inline bool is_channel_last(const ConvRows& rows) { return rows.data && rows.position_stride != 1; }

// A forward call uses `call` and `y`. A backward call has dy in `y`.
struct Arguments {
  Direction direction;
  ConvCall call;
  ConvRows y;
  ConvOperands gradients;

  std::array<const ConvRows*, 7> all_rows() const {
    const ConvOperands &in = call.operands, &out = gradients;
    return {&in.u, &in.pre_gate, &in.post_gate, &y, &out.u, &out.pre_gate, &out.post_gate};
  }

  bool needs_output() const { return gradients.post_gate.data; }
  bool needs_dz() const { return gradients.u.data || gradients.pre_gate.data; }
  bool needs_df() const { return gradients.kernel.data || gradients.reverse_kernel.data; }
  bool needs_g() const {
    return needs_dz() || needs_df() || gradients.skip.data || gradients.bias.data;
  }
  bool needs_slope() const { return call.activation != kConvIdentity && needs_g(); }
  bool needs_f() const {
    return direction == Direction::kForward || needs_output() || needs_dz() || needs_slope();
  }
};

}  // namespace lswm::conv
