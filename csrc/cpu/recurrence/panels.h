// The layout of every scratch matrix: weights, activations and gradients. A panel is a strip of
// columns, two vectors wide.
#pragma once

#include <algorithm>

#include "../lanes.h"
#include "../memory.h"
#include "../simd.h"

namespace lswm {

template <class T>
constexpr int kPanel = 2 * kLanes<T>;

template <class T>
constexpr int64_t panel_count(int64_t width) {
  return ceil_div(width, kPanel<T>);
}

template <class T>
Range features_of(Range panels, int64_t width) {
  return {panels.begin * kPanel<T>, std::min(panels.end * kPanel<T>, width)};
}

// A matrix stored as [panel][row][kPanel columns], so that a product reads both sides in order.
// Columns past its width hold zeros.
template <class T>
struct Panels {
  T* data;
  int64_t panel_stride;

  T* address(int64_t row, uint64_t column) const {
    return data + column / kPanel<T> * panel_stride + row * kPanel<T> + column % kPanel<T>;
  }
  Vector<T>& operator()(int64_t row, int64_t column) const {
    return *reinterpret_cast<Vector<T>*>(address(row, column));
  }
  Panels from_row(int64_t row) const { return {address(row, 0), panel_stride}; }
};

// Owns `count` matrices of one shape, at first all zeros.
template <class T>
class Matrices {
 public:
  // An odd number of rows keeps the panels of one row out of each other's cache sets.
  Matrices(int64_t count, int64_t rows, int64_t width)
      : panel_stride_((rows | 1) * kPanel<T>),
        matrix_stride_(panel_stride_ * panel_count<T>(width)),
        buffer_(count * matrix_stride_),
        data_(buffer_.data()) {}

  // Square matrices, with rows padded like the columns.
  Matrices(int64_t count, int64_t width)
      : Matrices(count, panel_count<T>(width) * kPanel<T>, width) {}

  Panels<T> operator[](int64_t index) const {
    return {data_ + index * matrix_stride_, panel_stride_};
  }

 private:
  int64_t panel_stride_, matrix_stride_;
  Buffer<T> buffer_;
  T* data_;
};

// Fills `columns` of `to` from a row-major square matrix.
template <class T>
void pack(const T* from, int64_t width, Range columns, Panels<T> to) {
  for (int64_t row = 0; row < width; ++row) {
    for_each_vector<T>(
        columns, [&](int64_t j, auto access) { to(row, j) = access.load(from + row * width + j); });
  }
}

// Likewise from its transpose, a square of vectors at a time.
template <class T>
void pack_transposed(const T* from, int64_t width, Range columns, Panels<T> to) {
  for (int64_t j = columns.begin; j < columns.end; j += kLanes<T>) {
    for_each_vector<T>({0, width}, [&](int64_t row, auto access) LSWM_INLINE {
      Vector<T> square[kLanes<T>];
      LSWM_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = j + i < width ? access.load(from + (j + i) * width + row) : Vector<T>{};
      }
      transpose(square);
      LSWM_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) to(row + i, j) = square[i];
    });
  }
}

}  // namespace lswm
