// The activation σ that follows the convolution and its bias. The launch plan sets ACTIVATION.
#pragma once

#include "cuda/ptx.cuh"
// The shared formulas use what ptx.cuh declares.
#include "common/activations.h"

namespace lswm::conv {

enum class Activation {
  kNone,      // and no bias either
  kIdentity,  // a bias alone
  kSilu,
  kGelu,
};

constexpr Activation kActivation = Activation::ACTIVATION;
constexpr bool kBiased = kActivation != Activation::kNone;
constexpr bool kActivated = kBiased && kActivation != Activation::kIdentity;

LSWM_DEVICE Activated<float> activate(float a) {
  if (!kActivated) return {a, 1};
  return kActivation == Activation::kSilu ? silu(a) : gelu(a);
}

// `bias` may be null.
LSWM_DEVICE float bias_of(const float* bias, u32 channel) {
  return kBiased && bias ? load_global(bias + channel) : 0;
}

}  // namespace lswm::conv
