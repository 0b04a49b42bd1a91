// The operations, as sequences of a backend's launches.
#pragma once

#include "csrc/backend.h"

namespace jax_ep {

inline void pass_gate(const Group& group, const GateCall& call, backend::Stream stream) {
  if (group.layout.gated) backend::gate(group, call, stream);
}

inline void plan(const Group& group, const PlanCall& call, backend::Stream stream) {
  pass_gate(group, {call.fingerprint}, stream);
  if (call.channels) return backend::small_plan(group, call, stream);
  backend::number_choices(group, call, stream);
  backend::finish_plan(group, call, stream);
}

inline void dispatch(const Group& group, const DispatchCall& call, backend::Stream stream) {
  pass_gate(group, {call.fingerprint, true, call.routing}, stream);
  backend::dispatch(group, call, {}, Part::kWhole, stream);
}

inline void combine(const Group& group, const CombineCall& call, backend::Stream stream) {
  pass_gate(group, {call.fingerprint, true, call.routing}, stream);
  backend::combine(group, call, stream);
}

inline void plan_and_dispatch(const Group& group, PlanCall planning, DispatchCall moving,
                              backend::Stream stream) {
  planning.fingerprint = moving.fingerprint =
      join_fingerprints("plan_and_dispatch", planning.fingerprint, moving.fingerprint);
  pass_gate(group, {planning.fingerprint}, stream);
  if (planning.channels) return backend::dispatch(group, moving, planning, Part::kWhole, stream);
  if (group.layout.ranks == 1) {  // There is no one to send ahead to.
    plan(group, planning, stream);
    return dispatch(group, moving, stream);
  }
  planning.fused = true;
  planning.weighted = moving.weighted;
  backend::number_choices(group, planning, stream);
  backend::dispatch(group, moving, {}, Part::kAhead, stream);
  backend::finish_plan(group, planning, stream);
  backend::dispatch(group, moving, {}, Part::kRest, stream);
}

}  // namespace jax_ep
