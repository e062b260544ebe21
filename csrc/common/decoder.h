// What a decoder's step takes, on the CPU and in CUDA. Each operator's decoder/contract.py mirrors
// its struct, and gives the shapes. Strides count elements.
#pragma once

namespace lswm::decoder {

constexpr int kPanel = 16;  // a matrix lies as [panel, input, kPanel outputs]
constexpr int kChunk = 32;  // the smallest tile of a convolution

enum ElementKind { kFloat32, kFloat64, kBfloat16, kFloat16 };

// A layer's row of `factors`.
enum Factor { kInputGain, kInputLimit, kOnHidden, kOnInput, kFactors };

// A slot's row of `state`, for one layer.
enum Field { kFieldH, kFieldC, kFieldQ, kFieldK, kFieldV, kFields };

struct StackStep {
  long long element;  // ElementKind, of x, y and the panels
  long long slots, layers, heads, width;
  const void* x;
  const unsigned char* active;  // null means all
  void *y, *state;
  const void *panels, *bias, *factors;
};

struct ConvStep {
  long long element;  // ElementKind, of u, the gates and y
  long long slots, channels, filters, span, tap_count;
  const void* u;
  long long u_stride;
  const void* pre_gate;  // either gate may be null
  long long pre_gate_stride;
  const void* post_gate;
  long long post_gate_stride;
  const unsigned char* active;  // null means all
  void* y;
  long long* positions;
  void *chunk, *ring;
  const void *first_taps, *taps, *spectra;
};

// For the CPU, which runs the rest of `LongConv` in the same call.
struct LongConvStep {
  ConvStep conv;  // its y is [slots, outputs]
  long long outputs;
  const void *panels, *bias;  // of the linear layer, which has twice as many
};

// The tile that runs when a slot has taken t inputs, where t is a multiple of kChunk. It reads
// `size` places of the ring from `from` on, and its results go to as many from `to` on.
struct TileAt {
  long long size, from, to;
  bool overwrites;  // no earlier tile has reached those places, so they hold nothing that is due

#ifdef __CUDACC__
  __device__
#endif
  TileAt(long long t, long long span)
      : size((t | span) & -(t | span)),
        from((t - size) & (span - 1)),
        to(t & (span - 1)),
        overwrites(size == t || size == span) {
  }
};

}  // namespace lswm::decoder
