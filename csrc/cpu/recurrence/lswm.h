// The C interface of the CPU kernels. lswm_kernels/recurrence/backends/contract.py gives the shapes
// and their meaning, and backends/cpu/arguments.py mirrors these structs.
#pragma once

#include <cstdint>

#include "../host.h"

extern "C" {

// [rows, steps, ...] with strides in elements; `data` is null where the tensor is absent.
struct LswmSequence {
  void* data;
  int64_t row_stride, step_stride;
};

struct LswmSweep {
  int64_t rows, steps, heads, width;
  int64_t element_size;  // 4 or 8

  int64_t row_groups;    // each head's rows are cut into this many tasks
  int64_t crew_size;     // above 1, so many threads share each step, instead of taking a task each
  int64_t pack_weights;  // forward only; the backward always packs

  const void *weight, *state;
  const void* input_scale;         // a gain and a limit, or null
  const void* output_gain;         // y is this times h; null means 1
  int64_t reversed_heads;          // the last so many read each row backwards from its length
  const int64_t* lengths;          // [rows], or null if all rows are full
  int64_t x_heads;                 // with half as many as `heads`, both halves read the same x
  LswmSequence x, control, saved;  // the backward needs x only with `input_scale`
};

struct LswmForward {
  LswmSweep sweep;
  const void* bias;
  LswmSequence y;
  void* final_state;
};

struct LswmBackward {
  LswmSweep sweep;
  const void* dfinal_state;
  LswmSequence dy, dx;
  void *dstate, *dweight, *dbias;  // the last two are null together
  double grad_clip;                // infinite for none
};

LSWM_EXPORT LswmStatus lswm_forward(const LswmForward*, const LswmHost*);
LSWM_EXPORT LswmStatus lswm_backward(const LswmBackward*, const LswmHost*);
}
