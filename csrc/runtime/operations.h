// Each operation, as the sequence of kernels that it launches.
#pragma once

#include "csrc/runtime/backend.h"

namespace jax_ep {

// Launches the entry barrier, if the group has one. `plan_failed` is the failure flag of the plan
// that the call takes, or null if it takes none.
inline void enter(const Comm& comm, uint64_t fingerprint, const int32_t* plan_failed,
                  backend::Stream stream) {
  if (comm.layout.recovers) backend::entry_barrier(comm, {fingerprint, plan_failed}, stream);
}

inline void all_reduce_max(const Comm& comm, const MaxCall& call, backend::Stream stream) {
  (comm.layout.recovers ? backend::entry_barrier : backend::all_reduce_max)(comm, call, stream);
}

inline void plan(const Comm& comm, const PlanCall& call, backend::Stream stream) {
  enter(comm, call.fingerprint, nullptr, stream);
  if (call.channels) return backend::small_plan(comm, call, stream);
  backend::count_choices(comm, call, stream);
  backend::finish_plan(comm, call, stream);
}

inline void dispatch(const Comm& comm, const DispatchCall& call, backend::Stream stream) {
  enter(comm, call.fingerprint, call.routing.failed, stream);
  backend::dispatch(comm, call, {}, Part::kWhole, stream);
}

inline void combine(const Comm& comm, const CombineCall& call, backend::Stream stream) {
  enter(comm, call.fingerprint, call.routing.failed, stream);
  backend::combine(comm, call, stream);
}

inline void plan_and_dispatch(const Comm& comm, PlanCall planning, DispatchCall moving,
                              backend::Stream stream) {
  planning.fingerprint = moving.fingerprint =
      join_fingerprints("plan_and_dispatch", planning.fingerprint, moving.fingerprint);
  enter(comm, planning.fingerprint, nullptr, stream);
  if (planning.channels) return backend::dispatch(comm, moving, planning, Part::kWhole, stream);
  if (comm.layout.ranks == 1) {  // There is no peer to send the first tile ahead to.
    plan(comm, planning, stream);
    return dispatch(comm, moving, stream);
  }
  planning.fused = true;
  planning.weighted = moving.weighted;
  backend::count_choices(comm, planning, stream);
  backend::dispatch(comm, moving, {}, Part::kFirstTile, stream);
  backend::finish_plan(comm, planning, stream);
  backend::dispatch(comm, moving, {}, Part::kRest, stream);
}

}  // namespace jax_ep
