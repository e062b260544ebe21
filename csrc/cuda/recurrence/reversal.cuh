// Heads that read each row backwards from its own length. Padding stays where it is.
#pragma once

#include "cuda/ptx.cuh"

namespace lswm {

struct Reversal {
  i64 first_head;
  const i64* lengths;  // [rows], or null if all rows are full

  // How many of a row's first steps this head takes in reverse.
  LSWM_DEVICE u32 steps_of(i64 row, u32 head, u32 steps) const {
    if (head < u32(first_head)) return 0;
    return lengths ? min(u32(load_global(lengths + row)), steps) : steps;
  }
};

// Where in x and y a head's step lies.
LSWM_DEVICE u32 time_of(u32 step, u32 reversed_steps) {
  return step < reversed_steps ? reversed_steps - 1 - step : step;
}

}  // namespace lswm
