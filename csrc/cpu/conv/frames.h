// Moves a window between the caller's rows and a thread's scratch, and applies the gates on the
// way.
#pragma once

#include "elements.h"
#include "plan.h"

namespace lswm::conv {

// A stretch of a row in scratch. The FFT takes its two halves as real and imaginary parts. Each
// half is followed by a spare vector, so the last vector of any run can be read or written whole.
template <class T>
struct Frame {
  T *first_half, *second_half;
  int64_t half;
  Range positions;

  bool has_second_half() const { return positions.size() > half; }

  // Calls body(values, run) for the parts of `range` that lie in each half.
  template <class Body>
  LSWM_INLINE void for_each_run(Range range, Body body) const {
    const int64_t middle = positions.begin + half;
    for (int64_t begin = range.begin, end; begin < range.end; begin = end) {
      end = begin < middle ? std::min(middle, range.end) : range.end;
      body(at(begin), Range{begin, end});
    }
  }

  T* at(int64_t position) const {
    const int64_t offset = position - positions.begin;
    return offset < half ? first_half + offset : second_half + (offset - half);
  }
};

// One row and its gate, which may be null. It is read as values·gate, and written as result·gate.
template <class Element>
struct Gated {
  Element* values;
  const Element* gate;
};

template <class Element, class T>
LSWM_INLINE inline void read(T* to, Gated<Element> from, Range run) {
  const Element* const values = from.values + run.begin;
  if (from.gate) {
    const Element* const gate = from.gate + run.begin;
    in_vectors<T>(run.size(), [&](int64_t i, int64_t lanes) LSWM_INLINE {
      store(to + i, load(values + i, lanes) * load(gate + i, lanes));
    });
  } else {
    in_vectors<T>(run.size(), [&](int64_t i, int64_t lanes)
                                  LSWM_INLINE { store(to + i, load(values + i, lanes)); });
  }
}

template <class T>
LSWM_INLINE inline void clear(T* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    Vector<T> zeros{};
    asm("" : "+r"(to));  // or the loop becomes a call of memset, which is slow for a vector or two
    store(to + i, zeros);
  }
}

// Fills the frame from the positions in `readable`. Beyond those it holds zeros, or the row again.
template <class Element, class T>
void fill(const Frame<T>& frame, Gated<Element> from, Range readable, bool wraps) {
  frame.for_each_run(frame.positions, [&](T* to, Range run) LSWM_INLINE {
    if (wraps) {
      const int64_t length = readable.size();
      for (int64_t begin = (run.begin % length + length) % length; run.size() > 0; begin = 0) {
        const int64_t count = std::min(run.size(), length - begin);
        read(to, from, {begin, begin + count});
        to += count, run.begin += count;
      }
    } else {
      const int64_t begin = std::clamp(readable.begin, run.begin, run.end);
      const int64_t end = std::clamp(readable.end, begin, run.end);
      clear(to, begin - run.begin);
      read(to + (begin - run.begin), from, {begin, end});
      clear(to + (end - run.begin), run.end - end);
    }
  });
}

template <class Element, class T>
void write(Gated<Element> to, const Frame<T>& frame, Range own) {
  frame.for_each_run(own, [&](const T* from, Range run) LSWM_INLINE {
    Element* const values = to.values + run.begin;
    if (to.gate) {
      const Element* const gate = to.gate + run.begin;
      in_vectors<T>(run.size(), [&](int64_t i, int64_t lanes) LSWM_INLINE {
        store(values + i, load(from + i) * load(gate + i, lanes), lanes);
      });
    } else {
      in_vectors<T>(run.size(), [&](int64_t i, int64_t lanes)
                                    LSWM_INLINE { store(values + i, load(from + i), lanes); });
    }
  });
}

// Whether a sample of the frame's values finds one this large. The first value usually is.
template <class T>
bool reaches(const Frame<T>& frame, T magnitude) {
  constexpr int64_t kStep = 17;  // odd, so that it does not follow the data's own period
  bool found = false;
  frame.for_each_run(frame.positions, [&](const T* values, Range run) LSWM_INLINE {
    for (int64_t i = 0; i < run.size() && !found; i += kStep)
      found = std::abs(values[i]) >= magnitude;
  });
  return found;
}

// Σ term(i, lanes) over the vectors of `count` values.
template <class T, class Term>
LSWM_INLINE inline double sum_of(int64_t count, Term term) {
  constexpr int kChains = 4;          // independent sums hide the addition's latency
  constexpr int64_t kStretch = 2048;  // a longer sum in T would lose accuracy
  double sum = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = std::min(i + kStretch, count);
    Vector<T> sums[kChains] = {};
    for (; i + kChains * kLanes<T> <= end; i += kChains * kLanes<T>) {
      LSWM_UNROLL
      for (int j = 0; j < kChains; ++j) sums[j] += term(i + j * kLanes<T>, kLanes<T>);
    }
    in_vectors<T>(end - i,
                  [&](int64_t j, int64_t lanes) LSWM_INLINE { sums[0] += term(i + j, lanes); });
    sum += total<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return sum;
}

template <class T>
double sum(const Frame<T>& frame, Range own) {
  double result = 0;
  frame.for_each_run(own, [&](const T* values, Range run) LSWM_INLINE {
    result += sum_of<T>(
        run.size(), [&](int64_t i, int64_t lanes) LSWM_INLINE { return load(values + i, lanes); });
  });
  return result;
}

// Σ a·b over `own`, for two frames of the same positions.
template <class T>
double dot(const Frame<T>& a, const Frame<T>& b, Range own) {
  double result = 0;
  a.for_each_run(own, [&](const T* values, Range run) LSWM_INLINE {
    const T* const others = b.at(run.begin);
    result += sum_of<T>(run.size(), [&](int64_t i, int64_t lanes) LSWM_INLINE {
      return load(values + i, lanes) * load(others + i, lanes);
    });
  });
  return result;
}

}  // namespace lswm::conv
