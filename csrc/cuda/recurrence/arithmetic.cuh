// The cell of common/cell.h, on one float.
#pragma once

#include "cuda/elements.cuh"

namespace lswm {
LSWM_DEVICE float damping(float a) { return reciprocal(1.0f + fabsf(a)); }
}  // namespace lswm

#include "common/cell.h"

namespace lswm {

LSWM_DEVICE State<float> select(bool first, const State<float>& a, const State<float>& b) {
  return {first ? a.h : b.h, first ? a.c : b.c, first ? a.q : b.q, first ? a.k : b.k,
          first ? a.v : b.v};
}

}  // namespace lswm
