// One step of a stack of LSWM cells. The slots that run are gathered into rows, which share each
// pass over the weights.
#include "../recurrence/input_scale.h"
#include "step.h"
// After simd.h, which declares `damping`.
#include "../../common/cell.h"

namespace lswm::decoder {
namespace {

template <class Element>
class Stack {
  using T = Arithmetic<Element>;
  using V = Vector<T>;

  // A head of a row has one stretch of scratch for each of these, and then one for each matrix's
  // sums. kOperandU holds c for the second product.
  enum Part {
    kInput,
    kOperandU,
    kOperandQ,
    kOperandK,
    kOperandV,
    kSums,
    kParts = kSums + kMatrices
  };

 public:
  explicit Stack(const StackStep& step)
      : step_(step),
        features_(step.heads * step.width),
        stretch_(in_whole_panels(step.width)),
        y_(static_cast<Element*>(step.y)),
        slots_(running_slots(step.slots, step.active, y_, features_)),
        scratch_(slots_.size() * step.heads * kParts * stretch_) {}

  void run(Threads threads) {
    threads = enough_for(threads, slots_.size() * kMatrices * features_ * step_.width);
    each_head([&](Head head) {
      const Element* x = static_cast<const Element*>(step_.x) + head.place;
      each_vector([&](int64_t j, int64_t n) { store(head.part(kInput) + j, load(x + j, n)); });
    });
    for (int64_t layer = 0; layer < step_.layers; ++layer) {
      layer_ = layer;
      find_operands();
      multiply(threads, kWf, kWo);
      update_cells();
      multiply(threads, kWo, kMatrices);
      find_outputs();
    }
    each_head([&](Head head) {
      Element* y = y_ + head.place;
      each_vector([&](int64_t j, int64_t n) { store(y + j, load(head.part(kInput) + j), n); });
    });
  }

 private:
  // One head of one running slot, in the current layer.
  struct Head {
    const Stack& stack;
    int64_t place;  // in x and y
    T *state, *scratch;
    const T* bias;

    T* field(int which) const { return state + which * stack.features_; }
    T* part(int which) const { return scratch + which * stack.stretch_; }

    LSWM_INLINE V result(int matrix, int64_t j, int64_t n) const {
      return load(part(kSums + matrix) + j) + load(bias + matrix * stack.step_.width + j, n);
    }
  };

  template <class Body>
  void each_head(Body body) const {
    T* scratch = scratch_.data();
    for (const int64_t slot : slots_) {
      T* state =
          static_cast<T*>(step_.state) + (slot * step_.layers + layer_) * kFields * features_;
      const T* bias = static_cast<const T*>(step_.bias) + layer_ * kMatrices * features_;
      for (int64_t first = 0; first < features_; first += step_.width) {
        body(Head{*this, slot * features_ + first, state + first, scratch,
                  bias + kMatrices * first});
        scratch += kParts * stretch_;
      }
    }
  }

  template <class Body>
  LSWM_INLINE void each_vector(Body body) const {
    in_vectors<T>(step_.width, body);
  }

  const T* factors() const { return static_cast<const T*>(step_.factors) + layer_ * kFactors; }

  void find_operands() const {
    LswmSweep sweep{};
    sweep.width = step_.width;
    sweep.input_scale = factors() + kInputGain;
    const InputScale<T> input_scale(sweep);
    each_head([&](Head head) {
      const auto scale = input_scale.of(head.part(kInput));
      each_vector([&](int64_t j, int64_t n) {
        const auto old = [&](int which) { return load(head.field(which) + j, n); };
        const State<V> before = {old(kFieldH), old(kFieldC), old(kFieldQ), old(kFieldK),
                                 old(kFieldV)};
        const V u = mixed_input(scale(load(head.part(kInput) + j)), before);
        const Operands<V> all = operands(u, before);
        store(head.part(kOperandU) + j, all.u);
        store(head.part(kOperandQ) + j, all.q);
        store(head.part(kOperandK) + j, all.k);
        store(head.part(kOperandV) + j, all.v);
      });
    });
  }

  void multiply(Threads threads, int first, int end) const {
    const int64_t width = step_.width, strips = Product<Element>::strips(width),
                  count = end - first;
    const int64_t rows = slots_.size(), row_stride = step_.heads * kParts * stretch_;
    threads.share(step_.heads * count * strips, [&](Range tasks) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        const int64_t head = task / strips / count, matrix = first + task / strips % count;
        const int64_t index = (layer_ * step_.heads + head) * kMatrices + matrix;
        const int operand = matrix < kWq || matrix == kWo ? kOperandU : kOperandQ + matrix - kWq;
        T* const scratch = scratch_.data() + head * kParts * stretch_;
        const Element* panels =
            static_cast<const Element*>(step_.panels) + index * stretch_ * width;
        const T* inputs = scratch + operand * stretch_;
        T* sums = scratch + (kSums + matrix) * stretch_;
        Product<Element>{panels, width, width, rows, inputs, row_stride, sums, row_stride}.run(
            task % strips);
      }
    });
  }

  void update_cells() const {
    each_head([&](Head head) {
      each_vector([&](int64_t j, int64_t n) {
        const V k = head.result(kWk, j, n), v = head.result(kWv, j, n);
        const V c = next_cell(load(head.field(kFieldC) + j, n), head.result(kWf, j, n),
                              head.result(kWi, j, n), k, v);
        store(head.part(kOperandU) + j, c);
        store(head.field(kFieldC) + j, c, n);
        store(head.field(kFieldQ) + j, head.result(kWq, j, n), n);
        store(head.field(kFieldK) + j, k, n);
        store(head.field(kFieldV) + j, v, n);
      });
    });
  }

  // Each layer's output replaces its input.
  void find_outputs() const {
    const T on_hidden = factors()[kOnHidden], on_input = factors()[kOnInput];
    each_head([&](Head head) {
      each_vector([&](int64_t j, int64_t n) {
        const V h = next_hidden(head.result(kWo, j, n), load(head.field(kFieldC) + j, n),
                                load(head.field(kFieldQ) + j, n));
        store(head.field(kFieldH) + j, h, n);
        T* const x = head.part(kInput) + j;
        store(x, on_hidden * h + on_input * load(x));
      });
    });
  }

  const StackStep& step_;
  const int64_t features_, stretch_;
  Element* const y_;
  const std::vector<int64_t> slots_;
  const Buffer<T> scratch_;
  int64_t layer_ = 0;
};

}  // namespace

extern "C" LSWM_EXPORT LswmStatus lswm_step(const StackStep* step, const LswmHost* host) {
  return run_kernel(*host, [&](Threads threads) {
    with_element(step->element,
                 [&](auto element) { Stack<decltype(element)>(*step).run(threads); });
  });
}

}  // namespace lswm::decoder
