// Tensors as a thread sees them: one step after another, in the order of its sweep.
#pragma once

#include "cuda/recurrence/place.cuh"
#include "cuda/recurrence/record.cuh"

namespace lswm {

constexpr bool kControlled = CONTROLLED;
constexpr int kLookahead = LOOKAHEAD;  // steps; a trip to DRAM outlasts one

template <class T>
class Cursor {
 public:
  // `offset` counts elements from the start of the head.
  LSWM_DEVICE Cursor(const Sequence<T>& sequence, const Sizes& sizes, const Place& place,
                     int offset)
      : stride_(sequence.strides.step), exists_(sequence.data != nullptr) {
    const i64 before_first = kBackward ? sizes.steps : -1;
    address_ = reinterpret_cast<u64>(sequence.at(place.row, before_first, place.head) + offset);
  }

  LSWM_DEVICE bool exists() const { return exists_; }

  // Returns each step's address in turn.
  LSWM_DEVICE T* advance() {
    address_ = kBackward ? address_ - stride_ : address_ + stride_;
    return reinterpret_cast<T*>(address_);
  }

 private:
  u64 address_, stride_;
  bool exists_;
};

// Fetches kUnits adjacent units a step into a ring in shared memory. A thread reads only what it
// copied itself, so the ring needs no barrier. Units that it does not fetch read as zero.
template <class T, class Unit, int kUnits, int kSlots = kLookahead>
class Prefetcher {
 public:
  using Ring = Unit[kSlots][kUnits][THREADS];

  LSWM_DEVICE Prefetcher(Ring& ring, const Cursor<const T>& cursor, int real_units)
      : ring_(ring), cursor_(cursor), real_units_(cursor.exists() ? real_units : 0) {}

  // Starts to fetch the next step.
  LSWM_DEVICE void request(u32 slot, bool wanted) {
    const Unit* from = reinterpret_cast<const Unit*>(cursor_.advance());
#pragma unroll
    for (int i = 0; i < kUnits; ++i) copy_async(unit(slot, i), from + i, wanted && i < real_units_);
  }

 protected:
  LSWM_DEVICE Unit* unit(u32 slot, int i) const { return &ring_[slot][i][threadIdx.x]; }

 private:
  Ring& ring_;
  Cursor<const T> cursor_;
  int real_units_;
};

// Whole words, because no less can be fetched.
class Controls : public Prefetcher<u32, u32, 1> {
 public:
  LSWM_DEVICE Controls(Ring& ring, const Sequence<const u32>& tensor, const Sizes& sizes,
                       const Place& place)
      : Prefetcher(ring, {tensor, sizes, place, 0}, place.has_row) {}

  LSWM_DEVICE void request(u32 slot, bool wanted) {
    if constexpr (kControlled) Prefetcher::request(slot, wanted);
  }

  LSWM_DEVICE u32 read(u32 slot) const { return kControlled ? load_shared(unit(slot, 0)) : kRun; }
};

// x or dy. A thread with one 16-bit feature fetches its neighbour too, to make up a word; the
// launch code sees to it that such pairs are aligned.
constexpr int kPerWord = 4 / sizeof(Element);
using InputWord = Packed<Element, kPerWord>;

class Inputs : public Prefetcher<Element, InputWord, (kFeatures + kPerWord - 1) / kPerWord> {
 public:
  LSWM_DEVICE Inputs(Ring& ring, const Sequence<const Element>& tensor, const Sizes& sizes,
                     const Place& place)
      : Prefetcher(ring, {tensor, sizes, place, place.feature & -kPerWord},
                   (place.real_features + kPerWord - 1) / kPerWord),
        place_(place) {}

  LSWM_DEVICE void read(u32 slot, float (&values)[kFeatures]) const {
    if constexpr (kFeatures < kPerWord) {
      const Element* pair = reinterpret_cast<const Element*>(unit(slot, 0));
      values[0] = to_float(load_shared(pair + place_.feature % 2));
    } else {
      LSWM_EACH_FEATURE(j) values[j] = load_shared(unit(slot, j / kPerWord))[j % kPerWord];
    }
  }

 private:
  const Place& place_;
};

// y or dx. They may lie at any address, so they are stored an element at a time.
class Outputs {
 public:
  LSWM_DEVICE Outputs(const Sequence<Element>& tensor, const Sizes& sizes, const Place& place)
      : cursor_(tensor, sizes, place, place.feature), place_(place) {}

  LSWM_DEVICE void write(const float (&values)[kFeatures]) {
    Element* to = cursor_.advance();
    LSWM_EACH_FEATURE(j) {
      store_global_if(cursor_.exists() && place_.real(j), to + j, from_float<Element>(values[j]));
    }
  }

 private:
  Cursor<Element> cursor_;
  const Place& place_;
};

// One slot beyond the ring holds the state before the first step, as if a step had saved it.
class Records
    : public Prefetcher<Element, Record::Chunk, kFeatures * Record::kChunks, kLookahead + 1> {
 public:
  static constexpr u32 kFirstState = kLookahead;

  LSWM_DEVICE Records(Ring& ring, const Sequence<const Element>& tensor, const Sizes& sizes,
                      const Place& place)
      : Prefetcher(ring, {tensor, sizes, place, place.feature * kSavedFields},
                   place.real_features * Record::kChunks) {}

  LSWM_DEVICE void set_first_state(int j, const State<float>& s) {
    const Record record = Record::from(s);
#pragma unroll
    for (int i = 0; i < Record::kChunks; ++i) {
      store_shared(unit(kFirstState, j * Record::kChunks + i), record.chunks[i]);
    }
  }

  LSWM_DEVICE Record read(u32 slot, int j) const {
    Record record;
#pragma unroll
    for (int i = 0; i < Record::kChunks; ++i) {
      record.chunks[i] = load_shared_whole(unit(slot, j * Record::kChunks + i));
    }
    return record;
  }
};

}  // namespace lswm
