// The weights as the user holds them, [heads, 6, width, width], for the kernels that pack them.
#pragma once

#include "cuda/recurrence/settings.cuh"

namespace lswm {

// Swapping the two strides transposes each matrix.
struct Matrices {
  const WEIGHT* data;
  i64 width, output_stride, input_stride;

  // Zero in the padding.
  LSWM_DEVICE float at(i64 head, Matrix matrix, int output, int input) const {
    const WEIGHT* first = data + (head * kMatrices + matrix) * width * width;
    if (output >= width || input >= width) return 0.0f;
    return to_float(load_global(first + output * output_stride + input * input_stride));
  }
};

}  // namespace lswm
