// What a team needs to convolve one of its filter's windows.
#pragma once

#include "cuda/conv/output.cuh"
#include "cuda/conv/team.cuh"

namespace lswm::conv {

using RowWindow = Window<RowPlace, Framing::FRAMING, SHARED>;

// The largest transform fills the registers. So do the middle pass of the three-pass form, and an
// activation.
constexpr bool kCrowded = LOG_SIZE == 14 || Framing::FRAMING == Framing::kWhole || kActivated;

struct Item {
  const Windows& windows;
  u32 filters, parts, index;

  // At the largest size, documents or an activation leave no register for the filter's number.
  LSWM_DEVICE Team team() const {
    return Team(filters, parts + (LOG_SIZE == 14 && (PACKED || kActivated) ? index >> 31 : 0),
                index);
  }

  LSWM_DEVICE RowWindow window() const {
    return RowWindow(windows, team().filter, index, team().first);
  }

  // The team's next item, or its filter's last.
  LSWM_DEVICE RowWindow next_window(u32 items) const {
    return RowWindow(windows, team().filter, min(index + parts, items - 1), team().first);
  }

  // With PACKED, each team has made a spectrum of its own.
  template <bool kConjugate>
  LSWM_DEVICE void multiply(Points& x, Complex* spectra, const OwnSkips& skips) const {
    SpectrumShare(spectra, PACKED ? team().number() : team().filter, team().thread)
        .multiply<kConjugate>(x, skips.at(team().filter, index));
  }

  // The same item, for use after its `transforms`-th transform. A crowded kernel has no
  // registers to hold addresses, so there they are worked out again. An index's top bits are 0,
  // and adding them keeps the compiler from seeing that it has done this work before.
  LSWM_DEVICE Item after(int transforms) const {
    return {windows, filters, parts, index + (kCrowded ? index >> (31 - transforms) : 0)};
  }

  // The forward pass, in which filter(item, x) acts on the spectrum. Item `next` is prefetched.
  template <class Filter>
  LSWM_DEVICE void convolve(const Gated<ELEMENT>& z, const Output& output, u32 next,
                            Filter filter) const {
    Points x;
    window().prefetch(output.y.gate, team().thread);
    RowWindow(windows, team().filter, next, team().first).prefetch(z, team().thread);
    window().load(x, z);
    team().fft.forward<RowWindow::kReal>(x);
    filter(after(1), x);
    after(1).team().fft.inverse(x);
    output.take(after(2).window(), x);
  }

  LSWM_DEVICE void convolve(Complex* spectra, const OwnSkips& skips, const Gated<ELEMENT>& z,
                            const Output& output, u32 items) const {
    convolve(z, output, min(index + parts, items - 1),
             [&](const Item& same, Points& x) { same.multiply<false>(x, spectra, skips); });
  }
};

}  // namespace lswm::conv
