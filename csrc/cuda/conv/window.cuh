// Moves a window of a [samples, channels, L] tensor between memory and a team's registers, and
// applies its gate on the way.
#pragma once

#include "cuda/conv/complex.cuh"
#include "cuda/elements.cuh"

namespace lswm::conv {

// How a row lies in a transform's 2M real values.
enum class Framing {
  kHalf,      // it fills the first M exactly; the rest are zero going in and dropped coming out
  kPadded,    // likewise, but it is shorter than M
  kDocument,  // likewise, for a stretch of the row that a table of documents names
  kHalves,    // likewise, for each of two stretches of M positions
  kWhole,     // it fills all 2M exactly
  kSliding,   // overlap-save: windows of 2M values, a hop apart, with zeros beyond the row's ends
  kCircular,  // likewise, but the row wraps around
};

struct alignas(16) Document {
  int sample, begin, end, padding;
};

// Which windows a launch takes. A filter's rows are numbered by sample, or by document, and then
// by the channels that share the filter. Its items are the windows of those rows, in order.
// Window w of a row owns the `hop` positions from w·hop, and starts `lead` positions before them.
struct Windows {
  i64 per_row, hop, lead;
  i64 first_filter, first_row, sharers;
  const Document* documents;
};

// A tensor whose last stride is 1; null if absent. Each carries its own copy of the length. With a
// single copy, the compiler would keep every bounds check from the load to the store, and spill.
template <class T>
struct Rows {
  T* data;
  i64 sample_stride, channel_stride, length;
};

// Values are read as rows·gate, and written as rows = value·gate.
template <class T, class Gate = T>
struct Gated {
  Rows<T> rows;
  Rows<Gate> gate;
};

// Place says where a thread's points lie in the window: point j has its real part at
// first + Place::offset(j), and its imaginary part Place::kHalf further on. Lengths, hops and leads
// are multiples of Place::kWidth, so that an access is all inside a row or all outside.
// kShared says that several channels use each filter.
template <class Place, Framing kFraming, bool kShared>
class Window {
 public:
  static constexpr bool kExact = kFraming == Framing::kHalf || kFraming == Framing::kWhole;
  static constexpr bool kSlides = kFraming == Framing::kSliding || kFraming == Framing::kCircular;
  static constexpr bool kReal = !kSlides && kFraming != Framing::kWhole;
  static constexpr int kHalves = kReal ? 1 : 2, kPoints = Place::kPoints, kWidth = Place::kWidth;
  using Points = Complex[kPoints];

  LSWM_DEVICE Window(const Windows& windows, u32 filter, u32 item, int first) : hop_(windows.hop) {
    // As in `Team`, adding the top bit keeps the division's reciprocal out of the loop's registers.
    const u32 per_row =
        kSlides || kFraming == Framing::kHalves ? windows.per_row + (item >> 31) : 1;
    const u32 sharers = kShared ? windows.sharers + (item >> 31) : 1;
    const u32 row = windows.first_row + item / per_row;
    sample_ = row / sharers;
    channel_ = static_cast<u32>(windows.first_filter + filter) * sharers + row % sharers;
    own_begin_ = item % per_row * hop_;
    if constexpr (kFraming == Framing::kDocument) {
      const Document document = load_global(windows.documents + sample_);
      sample_ = document.sample, own_begin_ = document.begin, document_end_ = document.end;
    }
    origin_ = kSlides ? own_begin_ - static_cast<int>(windows.lead) : own_begin_;
    start_ = origin_ + first;
  }

  LSWM_DEVICE u32 channel() const { return channel_; }

  // Calls `visit` on each value of x that stands for a position of the window.
  template <class Visit>
  LSWM_DEVICE static void each_value(Points& x, Visit visit) {
#pragma unroll
    for (Complex& point : x) {
      visit(point.re);
      if (!kReal) visit(point.im);
    }
  }

  // With kOwnOnly, positions that other windows own read as zero. With kScales, what is read
  // multiplies x, rather than replacing it.
  template <bool kOwnOnly = false, bool kScales = false, class T>
  LSWM_DEVICE void load(Points& x, const Gated<T>& from) const {
    from.gate.data ? read_all<kOwnOnly, kScales, true>(x, from)
                   : read_all<kOwnOnly, kScales, false>(x, from);
  }

  // Writes the positions that this window owns. `map` acts on each value before its gate.
  template <class T, class Gate, class Map>
  LSWM_DEVICE void store(const Points& x, const Gated<T, Gate>& to, Map map) const {
    to.gate.data ? write_all<true>(x, to, map) : write_all<false>(x, to, map);
  }

  template <class T, class Gate>
  LSWM_DEVICE void store(const Points& x, const Gated<T, Gate>& to) const {
    store(x, to, [](float value) { return value; });
  }

  // Two stores in one sweep: map(value) gives a `value` for the first and a `slope` for the second.
  // Both are multiplied by the first's gate, which must exist, and the second by its own as well.
  template <class T, class Map>
  LSWM_DEVICE void store_both(const Points& x, const Gated<T>& values,
                              const Gated<float, T>& slopes, Map map) const {
    constexpr int kBatch = 8;  // points whose gates are in flight; more would spill
    const int length = end(values.gate);
#pragma unroll
    for (int first = 0; first < kHalves * kPoints; first += kBatch) {
      // Never taken. Without a branch, the compiler starts later batches early, and spills.
      if (length <= first - kHalves * kPoints) return;
      const int half = first / kPoints, begin = first % kPoints;
      Access<T> common[kBatch / kWidth], own[kBatch / kWidth];
#pragma unroll
      for (int k = 0; k < kBatch; k += kWidth) {
        const int at = offset(half, begin + k);
        common[k / kWidth] = read<true>(row(values.gate), at, length);
        own[k / kWidth] = slopes.gate.data ? read<true>(row(slopes.gate), at, length) : Access<T>{};
      }
#pragma unroll
      for (int k = 0; k < kBatch; k += kWidth) {
        const int j = begin + k, at = offset(half, j);
        float value[kWidth], slope[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const auto both = map(half ? x[j + i].im : x[j + i].re);
          const float gate = common[k / kWidth][i];
          value[i] = both.value * gate;
          slope[i] = both.slope * gate * (slopes.gate.data ? own[k / kWidth][i] : 1);
        }
        write_if(owns(at, length), values.rows, at, value);
        write_if(owns(at, length), slopes.rows, at, slope);
      }
    }
  }

  // Starts the window on its way from DRAM to L2. The team's threads take equal stretches.
  template <class T>
  LSWM_DEVICE void prefetch(const Rows<T>& rows, int thread) const {
    constexpr int kStretch = kHalves * kPoints, kFetched = 64 / sizeof(T);
#pragma unroll
    for (int i = 0; i < kStretch; i += kFetched) {
      const int position = origin_ + thread * kStretch + i;
      prefetch_l2_if(rows.data && (kExact || below(position, end(rows))), row(rows) + position);
    }
  }

  template <class T>
  LSWM_DEVICE void prefetch(const Gated<T>& source, int thread) const {
    prefetch(source.rows, thread);
    prefetch(source.gate, thread);
  }

 private:
  template <class T>
  using Access = Packed<T, kWidth>;

  // 0 ≤ value < limit
  LSWM_DEVICE static bool below(u32 value, u32 limit) { return value < limit; }

  LSWM_DEVICE static constexpr int offset(int half, int j) {
    return half * Place::kHalf + Place::offset(j);
  }

  // In bytes, so that the compiler adds a position to the finished address in one instruction.
  template <class T>
  LSWM_DEVICE T* row(const Rows<T>& rows) const {
    const u64 index = sample_ * rows.sample_stride + channel_ * rows.channel_stride;
    return reinterpret_cast<T*>(reinterpret_cast<u64>(rows.data) + index * sizeof(T));
  }

  template <class T>
  LSWM_DEVICE int end(const Rows<T>& rows) const {
    const int length = rows.length;
    return kFraming == Framing::kDocument ? min(document_end_, length) : length;
  }

  LSWM_DEVICE bool owns(int offset, int length) const {
    if constexpr (!kSlides) return kExact || offset < length - start_;
    const int count = min(hop_, length - own_begin_);
    return below(own_begin_ + count - 1 - start_ - offset, count);
  }

  template <bool kOwnOnly, class T>
  LSWM_DEVICE Access<T> read(const T* row, int offset, int length) const {
    u32 position = start_ + offset;
    const T* from = row + start_ + offset;
    if constexpr (kFraming == Framing::kCircular && !kOwnOnly) {
      // Unsigned, a position left of 0 is huge, so each minimum wraps once if there is need.
      position = min(position, position + length);
      position = min(position, position - length);
      from = row + position;
    }
    const bool inside = kSlides && !kOwnOnly ? below(position, length) : owns(offset, length);
    return inside ? load_global(reinterpret_cast<const Access<T>*>(from)) : Access<T>{};
  }

  // `rows` may be absent.
  template <class T>
  LSWM_DEVICE void write_if(bool wanted, const Rows<T>& rows, int offset,
                            const float* values) const {
    Access<T>* const to = reinterpret_cast<Access<T>*>(row(rows) + start_ + offset);
    store_global_if(wanted && rows.data, to, Access<T>::from(values));
  }

  template <bool kOwnOnly, bool kScales, bool kGated, class T>
  LSWM_DEVICE void read_all(Points& x, const Gated<T>& from) const {
    const T *const rows = row(from.rows), *const gates = row(from.gate);
    const int length = end(kGated ? from.gate : from.rows);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Protects no data. With both halves' values and gates in flight, the registers would spill.
      if (half && kGated && kPoints / kWidth == 32) __syncwarp();
#pragma unroll
      for (int j = 0; j < kPoints; j += kWidth) {
        const auto values = read<kOwnOnly>(rows, offset(half, j), length);
        const auto gate = kGated ? read<kOwnOnly>(gates, offset(half, j), length) : Access<T>{};
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          float& held = half ? x[j + i].im : x[j + i].re;
          const float value = kGated ? values[i] * gate[i] : values[i];
          held = kScales ? held * value : value;
        }
      }
    }
  }

  template <bool kGated, class T, class Gate, class Map>
  LSWM_DEVICE void write_all(const Points& x, const Gated<T, Gate>& to, Map map) const {
    T* const rows = row(to.rows) + start_;
    const Gate* const gates = row(to.gate);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Loads first: the compiler may not move one above a store that could alias it.
      Access<Gate> gate[kPoints / kWidth];
#pragma unroll
      for (int j = 0; j < kPoints; j += kWidth) {
        gate[j / kWidth] =
            kGated ? read<true>(gates, offset(half, j), end(to.gate)) : Access<Gate>{};
      }
#pragma unroll
      for (int j = 0; j < kPoints; j += kWidth) {
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          values[i] = map(half ? x[j + i].im : x[j + i].re);
          if (kGated) values[i] *= gate[j / kWidth][i];
        }
        const auto rounded = Access<T>::from(values);
        if (owns(offset(half, j), end(to.rows))) {
          store_global(reinterpret_cast<Access<T>*>(rows + offset(half, j)), rounded);
        }
      }
    }
  }

  u32 channel_, sample_;
  int hop_, own_begin_, document_end_;
  int origin_, start_;  // the window's first position in the row, and the thread's
};

}  // namespace lswm::conv
