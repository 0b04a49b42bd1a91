#include "xla_ffi/jobs.h"

#include <stdexcept>

#include "csrc/runtime/operations.h"

namespace jax_ep::xla_ffi {
namespace {

using xla::ffi::Error;
using xla::ffi::ErrorCode;
using Launch = std::function<void(const Comm&, backend::Stream)>;

Error error(ErrorCode code, const std::string& text) { return Error(code, "jax_ep: " + text); }

Launch decode(Target target, Frame& frame, const Layout& layout) {
  if (target == Target::kMax) {
    const MaxCall call = decode_max(frame);
    return [=](const Comm& comm, auto stream) { all_reduce_max(comm, call, stream); };
  }
  if (target == Target::kDispatch) {
    const DispatchCall call = decode_dispatch(frame, decode_routing(frame, layout));
    return [=](const Comm& comm, auto stream) { dispatch(comm, call, stream); };
  }
  if (target == Target::kCombine) {
    const CombineCall call = decode_combine(frame, decode_routing(frame, layout), layout);
    return [=](const Comm& comm, auto stream) { combine(comm, call, stream); };
  }
  const PlanCall planning = decode_plan(frame, layout);
  if (target == Target::kPlan) {
    return [=](const Comm& comm, auto stream) { plan(comm, planning, stream); };
  }
  const DispatchCall moving = decode_dispatch(frame, planning.routing);
  if (moving.wants_weight_grads)
    throw std::invalid_argument("malformed call: weight gradients with a plan");
  return [=](const Comm& comm, auto stream) { plan_and_dispatch(comm, planning, moving, stream); };
}

Error run(Endpoint& endpoint, const Launch& launch, backend::Stream stream) {
  try {
    const auto use = [&](const Comm& comm) { launch(comm, stream); };
    const bool is_connected =
        backend::kIsAsynchronous ? endpoint.launch_together(use) : endpoint.while_connected(use);
    return is_connected ? Error::Success() : error(ErrorCode::kFailedPrecondition, kClosedText);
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
