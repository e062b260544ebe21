// The complex numbers of the CUDA kernels.
#pragma once

#include "common/complex.h"
#include "cuda/ptx.cuh"

namespace lswm::conv {

using Complex = ComplexOf<float>;
using ComplexPair = Vector<Complex, 2>;

}  // namespace lswm::conv
