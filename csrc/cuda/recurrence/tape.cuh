// What the backward sweep records for the parameters' gradients. See backends/tape.py.
//
// A delta is the loss's gradient by one matrix's result. A matrix's gradient is the sum, over all
// steps, of its delta's outer product with its operand.
#pragma once

#include "cuda/recurrence/streams.cuh"

namespace lswm {

// Where gradients.cu sums the products, it rebuilds the operands. The tape then has only deltas,
// and a step's six planes are adjacent, which saves the time loop their addresses.
constexpr bool kTapesOperands = TAPES_OPERANDS;
enum TapeOperand { kInput = kMatrices, kForQ, kForK, kForV, kCell };

// Writes planes of one shape, whose width is a multiple of 8: six of deltas, then five of operands.
class Tape : public Cursor<Element, 1, 8> {
 public:
  LSWM_DEVICE Tape(const Sequence<Element>& first_plane, const i64& plane_stride,
                   const Sizes& sizes, const Place& place)
      : Cursor(first_plane, sizes, place, place.feature),
        plane_stride_(kTapesOperands ? plane_stride : kWidth * sizeof(Element)) {}

  // `value(j)` is that of the thread's feature j. A held step records zeros.
  template <class Value>
  LSWM_DEVICE void write(Moment when, Command command, int plane, Value value) const {
    if (plane >= kMatrices && !kTapesOperands) return;
    using Values = Packed<Element, kFeatures>;
    float values[kFeatures];
    LSWM_EACH_FEATURE(j) values[j] = value(j);
    auto* to = reinterpret_cast<Values*>(u64(at(when)) + plane * plane_stride_);
    store_global_if(has(when, 0), to, command.holds() ? Values{} : Values::from(values));
  }

 private:
  u64 plane_stride_;
};

}  // namespace lswm
