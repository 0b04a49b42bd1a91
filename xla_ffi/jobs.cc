#include "xla_ffi/jobs.h"

#include <stdexcept>

#include "csrc/operations.h"

namespace jax_ep::xla_ffi {
namespace {

using xla::ffi::Error;
using xla::ffi::ErrorCode;
using Launch = std::function<void(const Group&, backend::Stream)>;

Error error(ErrorCode code, const std::string& text) { return Error(code, "jax_ep: " + text); }

Launch decode(Target target, Frame& frame, const Layout& layout) {
  if (target == Target::kDispatch) {
    const DispatchCall call = decode_dispatch(frame, decode_routing(frame, layout), layout);
    return [=](const Group& group, auto stream) { dispatch(group, call, stream); };
  }
  if (target == Target::kCombine) {
    const CombineCall call = decode_combine(frame, decode_routing(frame, layout), layout);
    return [=](const Group& group, auto stream) { combine(group, call, stream); };
  }
  const PlanCall planning = decode_plan(frame, layout);
  if (target == Target::kPlan) {
    return [=](const Group& group, auto stream) { plan(group, planning, stream); };
  }
  const DispatchCall moving = decode_dispatch(frame, planning.routing, layout);
  if (moving.probed) throw std::invalid_argument("malformed call: a probe with a plan");
  return
      [=](const Group& group, auto stream) { plan_and_dispatch(group, planning, moving, stream); };
}

Error run(Endpoint& endpoint, const Launch& launch, backend::Stream stream) {
  try {
    if (endpoint.while_connected([&](const Group& group) { launch(group, stream); })) {
      return Error::Success();
    }
    return error(ErrorCode::kFailedPrecondition, kClosedText);
  } catch (const std::exception& failure) {
    return error(ErrorCode::kInternal, failure.what());
  }
}

Job refusal(ErrorCode code, const std::string& text) {
  return [=](backend::Stream) { return error(code, text); };
}

}  // namespace

Job make_job(Target target, int device, Frame frame) {
  try {
    Endpoint* endpoint = Endpoint::find(frame.attribute("group"), device);
    if (!endpoint) return refusal(ErrorCode::kFailedPrecondition, kClosedText);
    return [endpoint, launch = decode(target, frame, endpoint->layout())](backend::Stream stream) {
      return run(*endpoint, launch, stream);
    };
  } catch (const std::invalid_argument& failure) {
    return refusal(ErrorCode::kInvalidArgument, failure.what());
  }
}

}  // namespace jax_ep::xla_ffi
