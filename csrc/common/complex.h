// The complex arithmetic of the convolution's FFT, for the CPU and CUDA kernels. It is written as
// the fused multiply-adds that it should cost. Real is a number or a vector of them.
// Signs are put on the data, not on the twiddle w, or GCC would spend instructions negating w.
#pragma once

#ifdef __CUDACC__
#define LSWM_COMPLEX    \
  template <class Real> \
  __device__ __forceinline__
#else
#define LSWM_COMPLEX    \
  template <class Real> \
  inline __attribute__((always_inline))
#endif

namespace lswm::conv {

// A pair of floats is aligned so that a GPU moves it in one access.
template <class Real>
struct alignas(sizeof(Real) < 8 ? 8 : sizeof(Real)) ComplexOf {
  Real re, im;
};

// a·b + c
LSWM_COMPLEX Real fused(Real a, Real b, Real c) {
#ifdef __CUDACC__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

LSWM_COMPLEX ComplexOf<Real> conjugate(ComplexOf<Real> a) { return {a.re, -a.im}; }

LSWM_COMPLEX ComplexOf<Real> operator+(ComplexOf<Real> a, ComplexOf<Real> b) {
  return {a.re + b.re, a.im + b.im};
}

LSWM_COMPLEX ComplexOf<Real> operator-(ComplexOf<Real> a, ComplexOf<Real> b) {
  return {a.re - b.re, a.im - b.im};
}

LSWM_COMPLEX ComplexOf<Real> operator*(ComplexOf<Real> a, Real b) { return {a.re * b, a.im * b}; }

LSWM_COMPLEX ComplexOf<Real> operator*(ComplexOf<Real> a, ComplexOf<Real> b) {
  return {fused(a.re, b.re, -(a.im * b.im)), fused(a.re, b.im, a.im * b.re)};
}

// a·conj(b)
LSWM_COMPLEX ComplexOf<Real> times_conjugate(ComplexOf<Real> a, ComplexOf<Real> b) {
  return {fused(a.re, b.re, a.im * b.im), fused(-a.re, b.im, a.im * b.re)};
}

// a·b + c
LSWM_COMPLEX ComplexOf<Real> multiply_add(ComplexOf<Real> a, ComplexOf<Real> b, ComplexOf<Real> c) {
  return {fused(a.re, b.re, fused(a.im, -b.im, c.re)), fused(a.re, b.im, fused(a.im, b.re, c.im))};
}

// (a, b) becomes (a + w·b, a − w·b), in six instructions: the difference is 2a minus the sum.
LSWM_COMPLEX void butterfly(ComplexOf<Real>& a, ComplexOf<Real>& b, ComplexOf<Real> w) {
  const ComplexOf<Real> sum = multiply_add(w, b, a);
  const Real two = Real{} + 2;
  b = {fused(two, a.re, -sum.re), fused(two, a.im, -sum.im)};
  a = sum;
}

// The same in three instructions, where a and b are real.
LSWM_COMPLEX void real_butterfly(ComplexOf<Real>& a, ComplexOf<Real>& b, ComplexOf<Real> w) {
  const ComplexOf<Real> sum = {fused(w.re, b.re, a.re), w.im * b.re};
  b = {fused(w.re, -b.re, a.re), -sum.im};
  a = sum;
}

// Undoes `butterfly`, except that it leaves both values doubled.
LSWM_COMPLEX void inverse_butterfly(ComplexOf<Real>& a, ComplexOf<Real>& b, ComplexOf<Real> w) {
  const ComplexOf<Real> sum = a + b;
  b = times_conjugate(a - b, w);
  a = sum;
}

}  // namespace lswm::conv
