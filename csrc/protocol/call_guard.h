// The beginning and the end of a call on one channel. The whole block calls these.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/faults.h"

namespace jax_ep {

// Returns false if the call must not touch the buffers. `is_planning` says that this launch is part
// of a large plan. `given` is the plan from an earlier call, if this call takes one.
JAX_EP_DEVICE bool begin_call(const Channel& channel, bool is_planning,
                              const Routing* given = nullptr) {
  bool ok = true;
  if (Block::thread() == 0) {
    Control& control = channel.control();
    // Issue all five loads before branching, so that their latencies overlap.
    const bool had_fault = has_fault(control), is_closed = !control.open;
    const bool interrupts_plan = !is_planning & (control.planning != 0);
    const bool lacks_plan = given && *given->failed != 0;
    const bool overlaps = Atomics::compare_and_swap(&channel.counters().busy, 0, 1) != 0;
    ok = !(had_fault | is_closed | overlaps | interrupts_plan | lacks_plan);
    if (__builtin_expect(!ok, false)) {
      if (!overlaps) channel.counters().busy = 0;
      if (!had_fault) {
        record_fault(channel, is_closed    ? FaultKind::kClosed
                              : lacks_plan ? FaultKind::kFailedPlan
                                           : FaultKind::kOverlap);
      }
    }
  }
  return Block::all(ok);
}

// Adds the call to the channel's counters, and frees the channel. If `steps` is 0 the call is not
// counted, so that a later launch can continue it.
JAX_EP_DEVICE void end_call(const Channel& channel, int steps) {
  if (Block::thread() != 0) return;
  ChannelCounters& counters = channel.counters();
  counters.steps = channel.steps_before() + steps;
  counters.calls = channel.calls_before() + (steps > 0);
  counters.busy = 0;
}

}  // namespace jax_ep
