// Tensors as a thread sees them: one moment after another, in the order of its sweep.
#pragma once

#include "cuda/recurrence/cursor.cuh"

namespace lswm {

constexpr bool kControlled = CONTROLLED;
constexpr int kLookahead = LOOKAHEAD;  // steps; a trip to DRAM outlasts one

// What to fetch now: the next turn, or with one turn a step, kLookahead steps ahead.
LSWM_DEVICE Moment ahead_of(Moment now, const Sizes& sizes) {
  static_assert(!kTakesTurns || kLookahead == 1);
  if (now.turn + 1 < turns_of(sizes)) return {now.step, now.turn + 1};
  return {now.step + kLookahead, 0};
}

// Fetches a thread's features into a ring in shared memory, in whole Units. A thread reads only
// what it copied itself, so the ring needs no barrier. Units that it does not fetch read as zero.
template <class T, class Unit, int kUnits, int kFields = 1, int kSlots = kLookahead,
          bool kInTime = false>
class Prefetcher {
 public:
  using Ring = Unit[kSlots][kUnits][THREADS];

  LSWM_DEVICE Prefetcher(Ring& ring, const Sequence<const T>& tensor, const Sizes& sizes,
                         const Place& place, int feature)
      : steps_(sizes.steps), ring_(ring), cursor_(tensor, sizes, place, feature) {}

  // For each moment in order.
  LSWM_DEVICE void request(Moment when) {
    cursor_.advance();
    const Unit* from = reinterpret_cast<const Unit*>(cursor_.at(when));
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const bool exists = cursor_.has(when, i * sizeof(Unit) / (kFields * sizeof(T)));
      copy_async(unit(slot_of(when), i), from + i, exists && when.step < steps_);
    }
  }

 protected:
  LSWM_DEVICE static u32 slot_of(Moment when) { return u32(when.step) % kLookahead; }
  LSWM_DEVICE Unit* unit(u32 slot, int i) const { return &ring_[slot][i][threadIdx.x]; }

  int steps_;

 private:
  Ring& ring_;
  Cursor<const T, kFields, 1, kInTime> cursor_;
};

// The factor on y, in shared memory, because the time loop has no register to spare for it.
struct alignas(16) Gain {
  float value;

  // A barrier must follow. Without a gain, the factor is 1.
  LSWM_DEVICE void set(const float* gain) {
    if (threadIdx.x == 0) store_shared(&value, gain ? load_global(gain) : 1.0f);
  }
  LSWM_DEVICE float get() const { return load_shared(&value); }
};

// What a row does at one step.
struct Command {
  u32 control;

  LSWM_DEVICE bool holds() const { return kControlled && control == kHold; }
  LSWM_DEVICE bool resets() const { return kControlled && control == kReset; }
};

// Whole words, because no less can be fetched.
class Commands : public Prefetcher<u32, u32, 1> {
 public:
  LSWM_DEVICE Commands(Ring& ring, const Sequence<const u32>& tensor, const Sizes& sizes,
                       const Place& place)
      : Prefetcher(ring, tensor, sizes, place, 0) {}

  LSWM_DEVICE void request(Moment when) {
    if constexpr (kControlled) Prefetcher::request(when);
  }

  LSWM_DEVICE Command read(Moment when) const {
    return {kControlled ? load_shared(unit(slot_of(when), 0)) : kRun};
  }
};

// x or dy. A thread with one 16-bit feature fetches its neighbour too, to make up a word; the
// launch code sees to it that such pairs are aligned.
class Inputs : public Prefetcher<Element, Word, (kFeatures + kPerWord - 1) / kPerWord, 1,
                                 kLookahead, kBackward> {
 public:
  LSWM_DEVICE Inputs(Ring& ring, const Sequence<const Element>& tensor, const Sizes& sizes,
                     const Place& place)
      : Prefetcher(ring, tensor, sizes, place, place.feature & -kPerWord), place_(place) {}

  LSWM_DEVICE float read(Moment when, int j) const {
    const Word* word = unit(slot_of(when), j / kPerWord);
    if constexpr (kFeatures < kPerWord) {
      return to_float(load_shared(reinterpret_cast<const Element*>(word) + place_.feature % 2));
    } else {
      return load_shared(word)[j % kPerWord];
    }
  }

 private:
  const Place& place_;
};

// y or dx. They may lie at any address, so they are stored an element at a time.
class Outputs : public Cursor<Element, 1, 1, !kBackward> {
 public:
  LSWM_DEVICE Outputs(const Sequence<Element>& tensor, const Sizes& sizes, const Place& place)
      : Cursor(tensor, sizes, place, place.feature) {}

  LSWM_DEVICE void write(Moment when, int j, float value) const {
    store_global_if(has(when, j), at(when) + j, from_float<Element>(value));
  }
};

class RecordWriter : public Cursor<Element, kSavedFields> {
 public:
  LSWM_DEVICE RecordWriter(const Sequence<Element>& tensor, const Sizes& sizes, const Place& place)
      : Cursor(tensor, sizes, place, place.feature) {}

  LSWM_DEVICE void write(Moment when, int j, const Record& record) const {
    auto* to = reinterpret_cast<Record::Chunk*>(at(when) + j * kSavedFields);
#pragma unroll
    for (int i = 0; i < Record::kChunks; ++i)
      store_global_if(has(when, j), to + i, record.chunk(i));
  }
};

// The state before the first step is read from a slot too, as if a step had saved it. A grid has no
// room for one beyond its ring, and sets the state just before it is read.
constexpr int kRecordSlots = kLookahead + !COOPERATIVE;

class RecordReader : public Prefetcher<Element, Record::Chunk, kFeatures * Record::kChunks,
                                       kSavedFields, kRecordSlots> {
 public:
  LSWM_DEVICE RecordReader(Ring& ring, const Sequence<const Element>& tensor, const Sizes& sizes,
                           const Place& place)
      : Prefetcher(ring, tensor, sizes, place, place.feature) {}

  LSWM_DEVICE void set_first_state(int j, const State<float>& s) {
    const Record record = Record::from(s);
#pragma unroll
    for (int i = 0; i < Record::kChunks; ++i) {
      store_shared(unit(kFirstState, j * Record::kChunks + i), record.chunk(i));
    }
  }

  LSWM_DEVICE Record read(Moment when, int j) const {
    const u32 slot = when.step < steps_ ? slot_of(when) : kFirstState;
    Record record;
#pragma unroll
    for (int i = 0; i < Record::kChunks; ++i) {
      record.set_chunk(i, load_shared_whole(unit(slot, j * Record::kChunks + i)));
    }
    return record;
  }

 private:
  static constexpr u32 kFirstState = kRecordSlots - 1;
};

}  // namespace lswm
