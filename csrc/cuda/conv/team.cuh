// What the kernels that hold whole rows on chip have in common. The launch plan sets the macros.
//
// A team is the threads of one transform. The teams of a block take neighbouring filters, and a
// filter's windows are dealt out in turn to `parts` blocks.
#pragma once

#include "cuda/conv/fft.cuh"

namespace lswm::conv {

using RowFft = Fft<LOG_SIZE, LOG_POINTS, LOG_SIZE, WIDTH, BY_PLANES>;
using Points = RowFft::Points;
constexpr int kPoints = RowFft::kPoints;
constexpr int kTeams = THREADS / RowFft::kThreads;
constexpr float kInverseSize = 1.0f / RowFft::kSize;
static_assert(kTeams == 1 || RowFft::kThreads <= 32);

struct RowPlace : RowFft::TimeLayout {
  static constexpr int kPoints = RowFft::kPoints, kWidth = RowFft::kWidth, kHalf = RowFft::kSize;
};

// A thread's share of one spectrum in an array of them. It lies as [pair of points, thread], so
// that accesses coalesce in global memory and meet no bank conflict in shared memory.
class SpectrumShare {
  ComplexPair* pairs_;

 public:
  LSWM_DEVICE SpectrumShare(Complex* spectra, i64 index, u32 thread)
      : pairs_(reinterpret_cast<ComplexPair*>(spectra + index * RowFft::kSize) + thread) {}

  // Points j and j + 1, for even j.
  LSWM_DEVICE ComplexPair* pair(int j) const { return pairs_ + j / 2 * RowFft::kThreads; }

  LSWM_DEVICE void load(Points& x) const {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      const ComplexPair points = load_global(pair(j));
      x[j] = points.at[0];
      x[j + 1] = points.at[1];
    }
  }

  LSWM_DEVICE void store(const Points& x) const {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) store_global(pair(j), ComplexPair{{x[j], x[j + 1]}});
  }

  // For a spectrum that waits in shared memory. A thread reads only the part that it wrote.
  LSWM_DEVICE void park(const Points& x) const {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) store_shared(pair(j), ComplexPair{{x[j], x[j + 1]}});
  }

  // With OWN_SKIPS, `skip` is added to every point of this spectrum first.
  template <bool kConjugate>
  LSWM_DEVICE void multiply(Points& x, float skip) const {
#pragma unroll
    for (int j = 0; j < kPoints; j += 2) {
      ComplexPair factors = load_global(pair(j));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (OWN_SKIPS) factors.at[i].re += skip;
        x[j + i] = x[j + i] * (kConjugate ? conjugate(factors.at[i]) : factors.at[i]);
      }
    }
  }
};

// Where channels share a filter but each has its own skip, the filter's spectrum cannot carry that.
// A skip's spectrum is a constant, so it is added as the spectra are multiplied.
struct OwnSkips {
  const float* values;  // [filter, item]
  i64 stride;
  i64 piece_levels;  // in the three-pass form, each of a filter's pieces counts as a filter

  LSWM_DEVICE float at(u32 filter, u32 item) const {
    return OWN_SKIPS ? load_global(values + (filter >> piece_levels) * stride + item) * kInverseSize
                     : 0;
  }
};

struct Team {
  u32 index, thread, filter, part;
  int first;
  RowFft fft;

  // A block's spare teams repeat the last filter, so that every lane of a warp takes the same path.
  // They store the same values as the team that they repeat.
  //
  // A loop makes its team anew for each item, and adds the item's top bit, which is always 0. The
  // compiler cannot know that, so it computes addresses where they are used. Otherwise it would
  // compute them all before the loop, and run out of registers.
  LSWM_DEVICE Team(u32 filters, u32 parts = 1, u32 item = 0)
      : index(kTeams > 1 ? threadIdx.x / RowFft::kThreads : 0),
        thread(threadIdx.x - index * RowFft::kThreads + (item >> 31)),
        filter(min(blockIdx.x / parts * kTeams + index, filters - 1) + (item >> 31)),
        part(blockIdx.x % parts),
        first(RowPlace::first(thread)),
        fft(shared_memory<u8>() + index * RowFft::kSharedBytes, thread) {}

  // The team's number in the grid.
  LSWM_DEVICE u32 number() const { return blockIdx.x * kTeams + index; }

  // From an impulse response in x. It carries the 1 / M that the inverse transform leaves out.
  LSWM_DEVICE void store_spectrum(Points& x, Complex* spectra, u32 place) const {
    fft.forward<false>(x);
#pragma unroll
    for (Complex& point : x) point = point * kInverseSize;
    SpectrumShare(spectra, place, thread).store(x);
  }
};

}  // namespace lswm::conv
