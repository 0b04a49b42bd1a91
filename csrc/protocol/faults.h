// How a kernel fails: it records the first fault for the host to read, and then ends normally.
#pragma once

#include "csrc/protocol/channel.h"

namespace jax_ep {

JAX_EP_DEVICE bool has_fault(Control& control) {
  return Atomics::load_relaxed(&control.fault) != 0;
}

// Atomically changes the rank's fault from `from` to `to`. Returns false if it was not `from`.
JAX_EP_DEVICE bool change_fault(Control& control, FaultKind from, FaultKind to) {
  const auto expected = static_cast<uint32_t>(from);
  return Atomics::compare_and_swap(&control.fault, expected, static_cast<uint32_t>(to)) == expected;
}

// Only the first fault is recorded, since the later ones follow from it.
JAX_EP_DEVICE void record_fault(const Channel& channel, FaultKind kind, int peer = -1,
                                uint64_t theirs = 0) {
  Control& control = channel.control();
  if (!change_fault(control, FaultKind::kNone, kind)) return;
  Fault& record = control.host->fault;
  record.kind = kind;
  record.peer = peer;
  record.call = channel.fingerprint();
  record.theirs = theirs;
  // This release pairs with the acquire in `Endpoint::fault`. A recovery cures only a timeout, so
  // the other faults hold in every epoch.
  Atomics::store_release(&record.epoch,
                         kind == FaultKind::kTimeout ? control.epoch.number : kEveryEpoch);
}

// Fails the call if the host has halted this epoch. One thread calls it.
JAX_EP_DEVICE void fail_if_halted(Control& control) {
  if (Atomics::load_acquire(&control.host->halted) < control.epoch.number) return;
  change_fault(control, FaultKind::kNone, FaultKind::kHalted);
}

// Records a fault, and returns false, if `peer` is in another call than this rank.
JAX_EP_DEVICE bool check_same_call(const Channel& channel, int peer, uint64_t theirs) {
  if (theirs != channel.fingerprint()) record_fault(channel, FaultKind::kMismatch, peer, theirs);
  return theirs == channel.fingerprint();
}

}  // namespace jax_ep
