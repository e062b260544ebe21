// The entry points. From here a call goes through plan.h, slabs.h, job.h and items.h to one of the
// two forms. A few taps on channel-last input go to channel_last.h instead.
#include "channel_last.h"
#include "slabs.h"

namespace lswm::conv {
namespace {

template <class Element>
void run(const Arguments& arguments, Threads threads) {
  const ConvCall& call = arguments.call;
  const ConvOperands& gradients = arguments.gradients;
  const size_t bytes = call.batch * call.channels * call.length * sizeof(Element);
  if (arguments.direction == Direction::kForward) prefer_huge_pages(arguments.y.data, bytes);
  for (const ConvRows& rows : {gradients.u, gradients.pre_gate, gradients.post_gate}) {
    if (rows.data) prefer_huge_pages(rows.data, bytes);
  }
  for (const ConvTaps& taps : {gradients.kernel, gradients.reverse_kernel}) {
    if (taps.data) {
      prefer_huge_pages(taps.data, call.filters * taps.length * sizeof(Arithmetic<Element>));
    }
  }
  const Plan plan(call, kLeafSize<Arithmetic<Element>>);
  if (ChannelLast<Element>::suits(arguments, plan)) {
    ChannelLast<Element>(arguments, plan).run(threads);
  } else {
    Slabs<Element>(arguments, plan).run(threads);
  }
}

LswmStatus run(const Arguments& arguments, const LswmHost& host) {
  const auto body = [&](Threads threads) {
    switch (arguments.call.element) {
      case kConvFloat32:
        return run<float>(arguments, threads);
      case kConvFloat64:
        return run<double>(arguments, threads);
      case kConvBfloat16:
        return run<Bf16>(arguments, threads);
      case kConvFloat16:
        return run<F16>(arguments, threads);
    }
  };
  // A whole row may be tiny, so only spectral.h flushes denormals, where that is harmless.
  return run_kernel(host, body, Denormals::kKeep);
}

}  // namespace
}  // namespace lswm::conv

using lswm::conv::Direction;

int32_t conv_forward(const ConvForward* arguments, const LswmHost* host) {
  return lswm::conv::run({Direction::kForward, arguments->call, arguments->y, {}}, *host);
}

int32_t conv_backward(const ConvBackward* arguments, const LswmHost* host) {
  const auto& [call, dy, gradients] = *arguments;
  return lswm::conv::run({Direction::kBackward, call, dy, gradients}, *host);
}
