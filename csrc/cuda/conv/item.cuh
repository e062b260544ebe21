// What a team needs to convolve one of its filter's windows.
#pragma once

#include "cuda/conv/team.cuh"
#include "cuda/conv/window.cuh"

namespace lswm::conv {

using RowWindow = Window<ELEMENT, RowPlace, Framing::FRAMING, SHARED>;

// Where channels share a filter but each has its own skip, the filter's spectrum cannot carry that.
// A skip's spectrum is a constant, so it is added as the spectra are multiplied.
struct OwnSkips {
  const float* values;  // [filter, item]
  i64 stride;
  i64 piece_levels;  // in the three-pass form, each of a filter's pieces counts as a filter
};

// The largest transform fills the registers, and so does the middle pass of the three-pass form.
constexpr bool kCrowded = LOG_SIZE == 14 || Framing::FRAMING == Framing::kWhole;

struct Item {
  const Windows& windows;
  u32 filters, parts, index;

  LSWM_DEVICE Team team() const { return Team(filters, parts, index); }

  LSWM_DEVICE RowWindow window() const {
    return RowWindow(windows, team().filter, index, team().first);
  }

  // The team's next item, or its filter's last.
  LSWM_DEVICE RowWindow next_window(u32 items) const {
    return RowWindow(windows, team().filter, min(index + parts, items - 1), team().first);
  }

  template <bool kConjugate>
  LSWM_DEVICE void multiply(Points& x, Complex* spectra, const OwnSkips& skips) const {
    const u32 filter = team().filter;
    const float* const own = skips.values + (filter >> skips.piece_levels) * skips.stride + index;
    const float skip = OWN_SKIPS ? load_global(own) * kInverseSize : 0;
    SpectrumShare(spectra, filter, team().thread).multiply<kConjugate>(x, skip);
  }

  // The same item, for use after its `transforms`-th transform. A crowded kernel has no
  // registers to hold addresses, so there they are worked out again. An index's top bits are 0,
  // and adding them keeps the compiler from seeing that it has done this work before.
  LSWM_DEVICE Item after(int transforms) const {
    return {windows, filters, parts, index + (kCrowded ? index >> (31 - transforms) : 0)};
  }
};

}  // namespace lswm::conv
