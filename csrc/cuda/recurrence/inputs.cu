// Makes x ready for a sweep in one pass, and finishes its gradient in one.
//
// The input limit needs a sum over a head's features, which a sweep could only get by a third
// exchange in each step. So these kernels apply it, as `reference.scaled_input` specifies. On the
// way they round to the operands' dtype, and put the steps of reversed heads in the sweep's order.
//
// A few adjacent lanes take one head's features at one step. They read them again from L1.
#include "cuda/recurrence/record.cuh"
#include "cuda/recurrence/reversal.cuh"

using namespace lswm;

using Input = INPUT;

struct InputsCall {
  i64 rows, steps, heads, width;
  i64 x_heads;   // with half as many as `heads`, both halves read the same x
  i64 lanes;     // for each head and step; a power of two up to 32
  i64 in_fours;  // whether every address and the width allow four elements at once
  Reversal reversal;
  const float* input_scale;  // the gain and the limit, or null
  Sequence<const u32> control;
  Sequence<const Input> x;
  Sequence<Element> swept;  // x as the forward sweep reads it, or dx as the backward wrote it
  Sequence<Input> dx;
};

// One lane's share of one head at one step, N features at a time.
template <int N>
class Share {
 public:
  LSWM_DEVICE explicit Share(const InputsCall& call) : call_(call) {
    // A launch has under 2³¹ of them.
    const u32 lanes = call.lanes, heads = call.heads, steps = call.steps;
    const u32 index = blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes;
    head_ = index % heads, step_ = index / heads % steps, row_ = index / heads / steps;
    const bool exists = row_ < call.rows;
    first_ = exists ? threadIdx.x % lanes * N : call.width;
    time_ = time_of(step_, exists ? call.reversal.steps_of(row_, head_, steps) : 0);
    x_ = call.x.at(row_, time_, head_ < call.x_heads ? head_ : head_ - call.x_heads);
    if (call.input_scale) find_scale();
  }

  LSWM_DEVICE void forward() const {
    each([&](int i) { store(swept() + i, [&, x = load(x_ + i)](int j) { return scaled(x[j]); }); });
  }

  LSWM_DEVICE void backward() const {
    float along_y = 0.0f;
    each([&](int i) {
      const auto x = load(x_ + i);
      const auto dy = load(swept() + i);
#pragma unroll
      for (int j = 0; j < N; ++j) along_y += dy[j] * scaled(x[j]);
    });
    along_y = slope_ * total(along_y);
    Input* dx = call_.dx.at(row_, time_, head_);
    const u32* control = call_.control.at(row_, step_, 0);
    const bool held = call_.control.data && first_ < call_.width && load_global(control) == kHold;
    each([&](int i) {
      const auto x = load(x_ + i);
      const auto dy = load(swept() + i);
      store(dx + i, [&](int j) {
        return held ? 0.0f : scaled(slope_ > 0 ? dy[j] - along_y * scaled(x[j]) : dy[j]);
      });
    });
  }

 private:
  // The shrinkage is 1 unless Σx² would overflow. Its product with the factor can be a denormal.
  LSWM_DEVICE float scaled(float x) const { return factor_ * (shrinkage_ * x); }

  LSWM_DEVICE void find_scale() {
    constexpr float kShrinkage = 0x1p-80f, kLargest = 0x1p126f;
    const float gain = load_global(call_.input_scale), limit = load_global(call_.input_scale + 1);
    slope_ = limit == 0.0f ? 0.0f : reciprocal(limit * limit * int(call_.width));
    float squares = 0.0f, shrunk_squares = 0.0f;
    each([&](int i) {
      const auto x = load(x_ + i);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        squares += x[j] * x[j];
        shrunk_squares += (kShrinkage * x[j]) * (kShrinkage * x[j]);
      }
    });
    const float square = reciprocal(gain * gain) + slope_ * total(squares);
    const float shrunk_square = slope_ * total(shrunk_squares);  // in which the gain is lost
    const bool shrinks = slope_ > 0 && square > kLargest;
    shrinkage_ = shrinks ? kShrinkage : 1.0f;
    factor_ = slope_ > 0 ? reciprocal(square_root(shrinks ? shrunk_square : square)) : gain;
  }

  LSWM_DEVICE float total(float value) const {
    for (u32 distance = u32(call_.lanes) / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
  }

  // Calls body(feature) for the first of each N.
  template <class Body>
  LSWM_DEVICE void each(Body body) const {
    for (int i = first_; i < int(call_.width); i += int(call_.lanes) * N) body(i);
  }

  LSWM_DEVICE Element* swept() const { return call_.swept.at(row_, step_, head_); }

  template <class T>
  LSWM_DEVICE static Packed<T, N> load(const T* from) {
    return load_global(reinterpret_cast<const Packed<T, N>*>(from));
  }

  template <class T, class Value>
  LSWM_DEVICE static void store(T* to, Value value) {
    float values[N];
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = value(j);
    store_global(reinterpret_cast<Packed<T, N>*>(to), Packed<T, N>::from(values));
  }

  const InputsCall& call_;
  u32 row_, head_, step_, time_;  // the step counts in the sweep's order
  int first_;
  const Input* x_;
  float factor_ = 1.0f, shrinkage_ = 1.0f, slope_ = 0.0f;
};

template <int N>
LSWM_DEVICE void run(const InputsCall& call) {
  const Share<N> share(call);
  call.dx.data ? share.backward() : share.forward();
}

extern "C" __global__ void __launch_bounds__(THREADS) lswm_inputs(const InputsCall call) {
  call.in_fours ? run<4>(call) : run<1>(call);
}
