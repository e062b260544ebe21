// The convolution's C interface. lswm_kernels/conv/backends/contract.py gives the formulas and the
// shapes, and cpu.py beside it fills these structs in. Strides count elements.
#pragma once

#include "../host.h"

extern "C" {

enum ConvElement { kConvFloat32, kConvFloat64, kConvBfloat16, kConvFloat16 };
enum ConvActivation { kConvIdentity, kConvSilu, kConvGelu };

// [B, H, L], or null. Either its positions or its channels have a stride of 1.
struct ConvRows {
  void* data;
  int64_t sample_stride, channel_stride, position_stride;
};

// [filters, length] with a last stride of 1. An operand that is not read is null, but has a length.
struct ConvTaps {
  void* data;
  int64_t stride, length;
};

// One value for each channel, or one for each filter; or null.
struct ConvScalars {
  void* data;
  int64_t stride, size;
};

// The operands, or their gradients. All but the rows are fp32, or fp64 beside fp64 rows.
struct ConvOperands {
  ConvRows u, pre_gate, post_gate;
  ConvTaps kernel, reverse_kernel;
  ConvScalars skip, bias;
};

struct ConvCall {
  int64_t element;  // ConvElement
  int64_t batch, channels, length, filters;
  int64_t circular;
  int64_t activation;     // ConvActivation
  const uint8_t* resets;  // contiguous [B, L], or null
  int64_t threads;
  ConvOperands operands;
};

struct ConvForward {
  ConvCall call;
  ConvRows y;
};

struct ConvBackward {
  ConvCall call;
  ConvRows dy;
  ConvOperands gradients;  // null where not wanted
};

LSWM_EXPORT int32_t conv_forward(const ConvForward* arguments, const LswmHost* host);
LSWM_EXPORT int32_t conv_backward(const ConvBackward* arguments, const LswmHost* host);
}
