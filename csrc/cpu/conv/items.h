// What a call does with one item, which is one window of one channel: it fills a form's frames from
// the caller's rows, has the form convolve them, and writes the results back.
#pragma once

#include <optional>

#include "epilogue.h"
#include "forms.h"

namespace lswm::conv {

struct Item {
  int64_t channel;
  const Window* window;  // a document's windows lie side by side
};

// What some items of one channel add to these gradients.
struct ChannelSums {
  double skip = 0, bias = 0;
};

// Each thread has its own. Every row has a position stride of 1.
template <class Element>
class Items {
  using T = Arithmetic<Element>;

 public:
  explicit Items(const Arguments& arguments)
      : arguments_(arguments),
        call_(arguments.call),
        in_(arguments.call.operands),
        y_(arguments.y),
        out_(arguments.gradients) {}

  Upcoming rows_of(Item item) const {
    Upcoming upcoming;
    if (item.channel >= call_.channels) return upcoming;
    for (const ConvRows* rows : arguments_.all_rows()) {
      upcoming.add(row(*rows, item), item.window->own);
    }
    return upcoming;
  }

  template <class Form>
  void forward(Form& form, Item item, Upcoming& upcoming) const {
    write_output(gated(y_, in_.post_gate, item), convolved(form, item, upcoming), item);
  }

  // With an activation, a document's items must come in order, from its first.
  template <class Form>
  void backward(Form& form, Item item, ChannelSums& sums, Upcoming& upcoming) {
    const Window& window = *item.window;
    const Frame<T> z = form.frame(kZ, window, Direction::kBackward);
    const Frame<T> g = form.frame(kG, window, Direction::kBackward);
    Step<T> step = {window, z, g, of_channel(in_.skip, item)};
    step.dz = arguments_.needs_dz(), step.df = arguments_.needs_df();

    if (!arguments_.needs_slope()) {
      // f ∗ z reads around a sliding window, while df must count each position of z once.
      step.output = arguments_.needs_output() && !window.slides;
      if (arguments_.needs_output() && window.slides) {
        write_output(dpost_gate(item), convolved(form, item, upcoming), item);
      }
      if (arguments_.needs_g()) fill(g, gated_dy(item), window.document, call_.circular);
    } else if (window.slides) {
      if (window.begins_document()) find_documents_g(form, item);
      fill(g, Gated<const T>{documents_g_->data(), nullptr}, window.document, call_.circular);
    } else {
      upcoming.spread_over_steps(2);
      const Frame<T> a = convolved(form, item, upcoming, step.df);
      step.z_is_kept = step.df;
      fill(g, gated_dy(item), window.document, false);
      through_activation(a, g, item);
    }

    if (step.output || (step.df && !step.z_is_kept) || out_.skip.data) {
      fill(z, gated(in_.u, in_.pre_gate, item), window.own, false);
    }
    if (out_.skip.data) sums.skip += dot(z, g, window.own);
    if (out_.bias.data) sums.bias += sum(g, window.own);
    if (!step.output && !step.dz && !step.df) return;

    form.apply(step, upcoming);
    if (step.output) write_output(dpost_gate(item), form.result(kZ, step), item);
    const Frame<T> dz = form.result(kG, step);
    if (out_.u.data) write(gated(out_.u, in_.pre_gate, item), dz, window.own);
    if (out_.pre_gate.data) write(gated(out_.pre_gate, in_.u, item), dz, window.own);
  }

 private:
  // f ∗ z
  template <class Form>
  LSWM_INLINE Frame<T> convolved(Form& form, Item item, Upcoming& upcoming,
                                 bool keeps_z = false) const {
    const Window& window = *item.window;
    const Frame<T> z = form.frame(kZ, window, Direction::kForward);
    fill(z, gated(in_.u, in_.pre_gate, item), window.document, call_.circular);
    Step<T> step = {window, z, {}, of_channel(in_.skip, item)};
    step.output = true, step.keeps_z = keeps_z;
    form.apply(step, upcoming);
    return form.result(kZ, step);
  }

  LSWM_INLINE void write_output(Gated<Element> to, const Frame<T>& convolved, Item item) const {
    if (in_.bias.data || call_.activation != kConvIdentity) {
      convolved.for_each_run(item.window->own, [&](T* values, Range run) {
        epilogue(item).apply(values, run.size());
      });
    }
    write(to, convolved, item.window->own);
  }

  // Multiplies g by σ′(a), and writes the gradient of post_gate.
  void through_activation(const Frame<T>& convolved, const Frame<T>& g, Item item) const {
    convolved.for_each_run(item.window->own, [&](T* values, Range run) {
      epilogue(item).apply(values, g.at(run.begin), run.size());
    });
    if (arguments_.needs_output()) write(dpost_gate(item), convolved, item.window->own);
  }

  // A sliding window reads g around itself, and g there needs the neighbours' f ∗ z.
  template <class Form>
  void find_documents_g(Form& form, Item item) {
    if (!documents_g_) documents_g_.emplace(call_.length + kLanes<T>);
    const Frame<T> g = {documents_g_->data(), nullptr, call_.length, {0, call_.length}};
    for (bool last = false; !last; ++item.window) {
      const Range own = item.window->own;
      last = own.end == item.window->document.end;
      Upcoming upcoming = last ? Upcoming() : rows_of({item.channel, item.window + 1});
      const Frame<T> a = convolved(form, item, upcoming);
      read(g.at(own.begin), gated_dy(item), own);
      through_activation(a, g, item);
    }
  }

  static Element* row(const ConvRows& rows, Item item) {
    const int64_t offset =
        item.window->sample * rows.sample_stride + item.channel * rows.channel_stride;
    return rows.data ? static_cast<Element*>(rows.data) + offset : nullptr;
  }

  static Gated<Element> gated(const ConvRows& rows, const ConvRows& gate, Item item) {
    return {row(rows, item), row(gate, item)};
  }

  Gated<Element> gated_dy(Item item) const { return gated(y_, in_.post_gate, item); }
  Gated<Element> dpost_gate(Item item) const { return gated(out_.post_gate, y_, item); }
  Epilogue<T> epilogue(Item item) const { return {call_.activation, of_channel(in_.bias, item)}; }

  T of_channel(const ConvScalars& scalars, Item item) const {
    if (!scalars.data) return 0;
    const int64_t index = scalars.size == call_.channels
                              ? item.channel
                              : item.channel * scalars.size / call_.channels;
    return static_cast<const T*>(scalars.data)[index * scalars.stride];
  }

  const Arguments& arguments_;
  const ConvCall& call_;
  const ConvOperands& in_;
  const ConvRows& y_;
  const ConvOperands& out_;
  std::optional<Buffer<T>> documents_g_;  // by position in the row
};

}  // namespace lswm::conv
