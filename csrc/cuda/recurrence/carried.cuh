// What a thread carries from one phase to the next.
//
// It stays in registers, unless rows take turns. The registers have no room for several turns, so
// each then parks its values in L2. A thread restores only what it parked itself, which needs no
// barrier.
#pragma once

#include "cuda/recurrence/team.cuh"

namespace lswm {

// The words that each feature has for one phase, and for a whole step. Unused ones cost no traffic.
constexpr int kPhaseWords = 16, kStepWords = 8;

// A T for each of the thread's features. It is parked in [blocks, turns, words,
// threads].
template <class T, int kFirstWord, int kRoom>
class Parked {
 public:
  LSWM_DEVICE Parked(const Workspace& workspace, const Sizes& sizes)
      : memory_(workspace.parked), turns_(turns_of(sizes)) {}

  LSWM_DEVICE T& operator[](int j) { return values_[j]; }

  LSWM_DEVICE void park(int turn) const {
    if constexpr (kTakesTurns) {
      u32 words[kWords];
      memcpy(words, values_, sizeof words);
#pragma unroll
      for (int i = 0; i < kWords; ++i) store_global(first_word(turn) + i * THREADS, words[i]);
    }
  }

  LSWM_DEVICE void restore(int turn) {
    if constexpr (kTakesTurns) {
      u32 words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = load_global(first_word(turn) + i * THREADS);
      memcpy(values_, words, sizeof words);
    }
  }

  // Depends on every word, so whatever uses it waits until all have been restored.
  LSWM_DEVICE u32 digest() const {
    u32 words[kWords], all = 0;
    memcpy(words, values_, sizeof words);
#pragma unroll
    for (u32 word : words) all |= word;
    return all;
  }

 private:
  static constexpr int kWords = sizeof(T) / sizeof(u32) * kFeatures;
  static_assert(kWords <= kRoom * kFeatures);
  static_assert(alignof(T) == sizeof(u32), "padding would be carried a byte to a register");

  LSWM_DEVICE u32* first_word(u32 turn) const {
    constexpr u32 kPerTurn = (kPhaseWords + kStepWords) * kFeatures * THREADS;
    const u32 own = (blockIdx.x * turns_ + turn) * kPerTurn + threadIdx.x;
    return memory_ + own + kFirstWord * kFeatures * THREADS;
  }

  u32* memory_;
  u32 turns_;
  T values_[kFeatures];
};

// What one phase hands to the next. Each overwrites the words that it has just restored.
template <class T>
using Carried = Parked<T, 0, kPhaseWords>;

// What is kept through a whole step.
template <class T>
using Kept = Parked<T, kPhaseWords, kStepWords>;

// Calls run(turn) for each of the job's turns.
template <class Run>
LSWM_DEVICE void each_turn(const Sizes& sizes, Run run) {
#pragma unroll 1
  for (int turn = 0; turn < turns_of(sizes); ++turn) run(turn);
}

}  // namespace lswm
