// What the forward saves for the backward, and the tensors that hold a value for each step.
#pragma once

#include "cuda/recurrence/settings.cuh"

namespace lswm {

// In bytes. The time loop then adds a kernel parameter as it is, which takes no register.
struct Strides {
  i64 row, step, head;
};

// [rows, steps, heads, features], or null.
template <class T>
struct Sequence {
  T* data;
  Strides strides;

  LSWM_DEVICE T* at(i64 row, i64 step, i64 head) const {
    const i64 offset = row * strides.row + step * strides.step + head * strides.head;
    return (T*)((const u8*)data + offset);
  }
};

// c is a sum over many steps, and can pass f16's largest value while everything else is small.
//   - Wo multiplies c / 1024. That holds up to 6.7e7, and is still right to 3e-5 near zero.
//   - Memory holds c's signed square root, which has twice the exponent range for one bit less.
constexpr bool kShortRange = kSame<Element, f16>;
constexpr float kCellOperandScale = kShortRange ? 1024.0f : 1.0f;

LSWM_DEVICE float stored_cell(float c) {
  return kShortRange ? copysignf(square_root(fabsf(c)), c) : c;
}

constexpr int kPerWord = 4 / sizeof(Element);
using Word = Packed<Element, kPerWord>;

// One feature at one step, in the order of `Saved`.
struct Record {
  static constexpr int kChunks = kSavedFields / kPerWord / 4;
  using Chunk = Vector<Word, 4>;  // what one access moves
  Word words[4 * kChunks];

  LSWM_DEVICE static Record from(const State<float>& s, float u = 0.0f, float af = 0.0f,
                                 float ai = 0.0f, float ao = 0.0f) {
    const float fields[kSavedFields] = {stored_cell(s.c), s.q, s.k, s.v, u, af, ai, ao};
    Record record;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) record.words[i] = Word::from(fields + i * kPerWord);
    return record;
  }

  LSWM_DEVICE Chunk chunk(int i) const {
    return {{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]}};
  }

  LSWM_DEVICE void set_chunk(int i, const Chunk& chunk) {
#pragma unroll
    for (int k = 0; k < 4; ++k) words[4 * i + k] = chunk.at[k];
  }

  LSWM_DEVICE float operator[](Saved field) const {
    const float value = words[field / kPerWord][field % kPerWord];
    return kShortRange && field == kC ? value * fabsf(value) : value;
  }

  // The state that the next step starts from, without h, which the backward never needs.
  LSWM_DEVICE State<float> state(bool next_resets) const {
    const Record& own = *this;
    return select(next_resets, default_state<float>(), {0.0f, own[kC], own[kQ], own[kK], own[kV]});
  }
};

}  // namespace lswm
