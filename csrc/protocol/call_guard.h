// The beginning and the end of a call on one channel. The whole block calls these.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/messages.h"

namespace jax_ep {

// Claims the channel. One of the threads gets false if the call must not touch the buffers.
// `is_planning` says that this launch is part of a large plan. `given` is the plan from an earlier
// call, if this call takes one.
JAX_EP_DEVICE bool claim_channel(const Channel& channel, bool is_planning,
                                 const Routing* given = nullptr) {
  bool ok = true;
  if (Block::thread() == first_thread_of_warp(-3)) {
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
  return ok;
}

// Claims the channel, and returns false to every thread if the call must not touch the buffers.
JAX_EP_DEVICE bool begin_call(const Channel& channel, bool is_planning,
                              const Routing* given = nullptr) {
  return Block::all(claim_channel(channel, is_planning, given));
}

// Frees the channel for the next launch, which may continue the same call.
JAX_EP_DEVICE void end_launch(const Channel& channel) {
  if (Block::thread() == 0) channel.counters().busy = 0;
}

// Adds the call to the channel's counters, and frees the channel.
JAX_EP_DEVICE void count_call(const Channel& channel) {
  Block::sync();  // Other warps may still be reading the call's last slot.
  if (Block::thread() != 0) return;
  ChannelCounters& counters = channel.counters();
  counters.steps = channel.steps_before(0);
  counters.calls = channel.state().before.calls + 1;
  if (channel.spans_nodes()) {
    counters.messages = channel.messages_before(0);
    for (int i = 0; i < 2; ++i) counters.last_sent[i] = channel.state().last_sent[i];
  }
  end_launch(channel);
}

// Ends a call that began and then had a fault. If ranks are in different calls, it tells the peers,
// so that they need not wait for the deadline.
JAX_EP_DEVICE void fail_call(const Channel& channel) {
  uint64_t& mismatch = channel.flags(channel.own(), channel.rank()).mismatch;
  bool has_none = true;
  if (Block::thread() == 0) {
    // This fence pairs with the one in `keep_mismatch`.
    Atomics::fence_device();
    has_none = (mismatch = Atomics::load_acquire(&channel.control().mismatch)) == 0;
  }
  if (Block::all(has_none)) return;
  for_each_neighbour(channel, [&](Flags& flags) {
    flags.mismatch = mismatch;
    // This release pairs with the acquire in `wait_for_neighbour`.
    Atomics::store_release(&flags.step, Signal::of(channel, channel.steps_before(0), true).word);
  });
  // After a first message, the other nodes know this rank's call, and find any mismatch themselves.
  if (!channel.spans_nodes() || channel.state().has_posted) return;
  post_messages(
      channel, 0, [&](int) { return Payload{&mismatch, &mismatch, sizeof(mismatch)}; }, true);
}

// Ends a call that has begun, and returns `ok`, which is false if it had a fault.
JAX_EP_DEVICE bool end_call(const Channel& channel, bool ok) {
  __builtin_expect(ok, true) ? count_call(channel) : fail_call(channel);
  return ok;
}

// Runs `body()` as one call of the channel, unless the call cannot begin. Returns false on a fault.
// `given` is as in `claim_channel`.
template <class Body>
JAX_EP_DEVICE bool run_call(const Channel& channel, const Routing* given, Body body) {
  return begin_call(channel, false, given) && end_call(channel, body());
}

}  // namespace jax_ep
