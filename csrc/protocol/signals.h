// The word with which ranks signal each other, and its use within a node.
#pragma once

#include "csrc/protocol/deadline.h"
#include "csrc/protocol/probe.h"

namespace jax_ep {

// One word says how far its sender has come, and which call it is in. So a rank needs no second
// message to learn that a peer is in another call.
struct Signal {
  // The count wraps round. That is safe because peers are never more than a few steps apart.
  static constexpr int kCountBits = 13;
  static constexpr uint64_t kCounts = 1 << kCountBits;
  static constexpr uint64_t kRefuses = kCounts << kFingerprintBits;
  static constexpr uint64_t kOddCall = kRefuses << 1, kIsSet = kOddCall << 1;

  uint64_t word;

  // `count` is the number of steps or messages that the sender has done in this epoch.
  JAX_EP_DEVICE static Signal of(uint64_t count, int parity, bool refuses = false) {
    return {kIsSet | parity * kOddCall | refuses * kRefuses | count % kCounts << kFingerprintBits |
            Channel::state().fingerprint};
  }

  JAX_EP_DEVICE uint64_t fingerprint() const { return word & kFingerprintMask; }
  JAX_EP_DEVICE bool has_reached(uint64_t count) const {
    return word != 0 && ((word >> kFingerprintBits) - count) % kCounts < kCounts / 2;
  }
  // Whether the sender has come as far as this call, and is in another one or refuses it. A sender
  // that has gone on to the next call has found this rank's fingerprint equal to its own.
  JAX_EP_DEVICE bool disagrees(int parity) const {
    const uint64_t difference = word ^ of(0, parity).word;
    return !(difference & (kIsSet | kOddCall)) && difference & (kRefuses | kFingerprintMask);
  }
};

// Records the fault that a signal from `peer` shows, which disagrees with this rank's call. If the
// peer refuses the call because of a third rank, it has left that mismatch in `passed_on`.
JAX_EP_DEVICE void record_disagreement(const Channel& channel, int peer, Signal signal,
                                       const uint64_t& passed_on) {
  const bool is_passed_on = signal.fingerprint() == channel.state().fingerprint;
  record_mismatch(channel,
                  is_passed_on ? Mismatch{passed_on} : Mismatch::of(peer, signal.fingerprint()));
}

// Returns the flags that this rank writes at its neighbour of that index.
JAX_EP_DEVICE Flags& flags_at(const Channel& channel, int neighbour) {
  const Topology& topology = channel.topology();
  return channel.flags(channel.route(topology.neighbour(neighbour)).buffer,
                       topology.seat_at(neighbour));
}

// Tells a neighbour that the channel has done so many steps of this phase. One thread calls it.
JAX_EP_DEVICE void signal_neighbour(const Channel& channel, int neighbour, int steps,
                                    bool refuses = false) {
  Probe::before_release();
  // This release pairs with the acquire in `wait_for_neighbour`.
  Atomics::store_release(&flags_at(channel, neighbour).step,
                         Signal::of(channel.steps_before(steps), channel.parity(), refuses).word);
}

// Tells the node's other ranks that this one has done its part of `step`, and of all earlier steps.
// The whole block calls it.
JAX_EP_DEVICE void signal_node(const Channel& channel, int step) {
  // This barrier orders every thread's reads and writes before the release.
  Block::sync();
  block_for(channel.topology().node_size - 1,
            [&](int i) { signal_neighbour(channel, i + 1, step + 1); });
}

// Waits until a neighbour has signalled `step`. One thread calls it. Returns false on a fault.
JAX_EP_DEVICE bool wait_for_neighbour(const Channel& channel, int neighbour, int step) {
  Flags& flags = channel.flags(channel.own(), neighbour);
  const uint64_t count = channel.steps_before(step + 1);
  const int peer = channel.topology().neighbour(neighbour);
  Signal signal;
  const auto has_arrived = [&] {
    // This acquire pairs with the release in `signal_neighbour`.
    signal = {Atomics::load_acquire(&flags.step)};
    return signal.has_reached(count) || signal.disagrees(channel.parity());
  };
  if (!wait_until(channel, peer, has_arrived, [] {})) return false;
  if (__builtin_expect(!signal.disagrees(channel.parity()), true)) return true;
  record_disagreement(channel, peer, signal, flags.mismatch);
  return false;
}

// Deals the waits for the node's signals of `step` to the threads. Returns false to a thread that
// has met a fault.
JAX_EP_DEVICE bool wait_for_own_neighbours(const Channel& channel, int step) {
  bool ok = true;
  // The first warp may still be in the release of this rank's own signal, so another one polls.
  block_for_from_middle(channel.topology().node_size - 1,
                        [&](int i) { ok = ok && wait_for_neighbour(channel, i + 1, step); });
  return ok;
}

// Waits until the whole node has signalled `step`. The whole block calls it. Returns false on a
// fault.
JAX_EP_DEVICE bool wait_for_node(const Channel& channel, int step) {
  // This barrier orders the acquires before whatever the other threads do next.
  return Block::all(wait_for_own_neighbours(channel, step));
}

}  // namespace jax_ep
