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

constexpr uint64_t kFingerprintMask = (uint64_t{1} << kFingerprintBits) - 1;

// A rank and the fingerprint of its call, in one word that is never 0.
struct Mismatch {
  uint64_t word;

  JAX_EP_DEVICE static Mismatch of(int rank, uint64_t fingerprint) {
    return {static_cast<uint64_t>(rank + 1) << kFingerprintBits | fingerprint};
  }
  JAX_EP_DEVICE int rank() const { return (word >> kFingerprintBits) - 1; }
  JAX_EP_DEVICE uint64_t fingerprint() const { return word & kFingerprintMask & ~kSerialMask; }
};

// Keeps the mismatch, so that every channel that fails can pass it on. One thread calls it.
JAX_EP_DEVICE void keep_mismatch(const Channel& channel, Mismatch mismatch) {
  Atomics::store_max(&channel.control().mismatch, mismatch.word);
  // This fence pairs with the one in `fail_call`: a channel that sees the fault sees this too.
  Atomics::fence_device();
}

JAX_EP_DEVICE void record_mismatch(const Channel& channel, Mismatch mismatch) {
  keep_mismatch(channel, mismatch);
  record_fault(channel, FaultKind::kMismatch, mismatch.rank(), mismatch.fingerprint());
}

}  // namespace jax_ep
