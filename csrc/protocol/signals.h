// The word with which ranks signal each other, and its use within a node.
#pragma once

#include "csrc/protocol/deadline.h"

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

  // `count` is the number of steps or messages that the channel has done in this epoch.
  JAX_EP_DEVICE static Signal of(const Channel& channel, uint64_t count, bool refuses = false) {
    return {kIsSet | channel.parity() * kOddCall | refuses * kRefuses |
            count % kCounts << kFingerprintBits | channel.fingerprint()};
  }

  JAX_EP_DEVICE uint64_t fingerprint() const { return word & kFingerprintMask; }
  JAX_EP_DEVICE bool has_reached(uint64_t count) const {
    return word != 0 && ((word >> kFingerprintBits) - count) % kCounts < kCounts / 2;
  }
  // Whether the sender has come as far as this call, and is in another one or refuses it. A sender
  // that has gone on to the next call has found this rank's fingerprint equal to its own.
  JAX_EP_DEVICE bool disagrees(const Channel& channel) const {
    const uint64_t difference = word ^ of(channel, 0).word;
    return !(difference & (kIsSet | kOddCall)) && difference & (kRefuses | kFingerprintMask);
  }
};

// Records a fault, and returns false, if the signal from `peer` disagrees with this rank's call.
JAX_EP_DEVICE bool check_signal(const Channel& channel, int peer, Signal signal) {
  if (__builtin_expect(!signal.disagrees(channel), true)) return true;
  const bool is_passed_on = signal.fingerprint() == channel.fingerprint();
  record_mismatch(channel, is_passed_on ? Mismatch{channel.flags(channel.own(), peer).mismatch}
                                        : Mismatch::of(peer, signal.fingerprint()));
  return false;
}

// Calls `use(the flags that this rank writes there)` for each other rank of the node.
template <class Use>
JAX_EP_DEVICE void for_each_neighbour(const Channel& channel, Use use) {
  const Topology& topology = channel.topology();
  block_for(topology.node_size - 1, [&](int i) {
    use(channel.flags(channel.route(topology.neighbour(i + 1)).buffer, channel.rank()));
  });
}

// Tells the node's other ranks that this one has done its part of `step`, and of all earlier steps.
// The whole block calls it.
JAX_EP_DEVICE void signal_node(const Channel& channel, int step) {
  // This barrier orders every thread's reads and writes before the release below.
  Block::sync();
  for_each_neighbour(channel, [&](Flags& flags) {
    // This release pairs with the acquire in `wait_for_neighbour`.
    Atomics::store_release(&flags.step, Signal::of(channel, channel.steps_before(step + 1)).word);
  });
}

// Tells the node's other ranks which call this one is in, before it has signalled any step of it.
// One thread calls it.
JAX_EP_DEVICE void announce_call(const Channel& channel) {
  const Topology& topology = channel.topology();
  JAX_EP_NO_UNROLL
  for (int i = 1; i < topology.node_size; ++i) {
    Flags& flags = channel.flags(channel.route(topology.neighbour(i)).buffer, channel.rank());
    // This is a release because a neighbour may still be waiting for the signal that it replaces.
    Atomics::store_release(&flags.step, Signal::of(channel, channel.steps_before(0)).word);
  }
}

// Waits until `peer` has signalled `step`. One thread calls it. Returns false on a fault.
JAX_EP_DEVICE bool wait_for_neighbour(const Channel& channel, int peer, int step) {
  uint64_t* word = &channel.flags(channel.own(), peer).step;
  const uint64_t count = channel.steps_before(step + 1);
  Signal signal;
  const auto has_arrived = [&] {
    // This acquire pairs with the release in `signal_node`.
    signal = {Atomics::load_acquire(word)};
    return signal.has_reached(count) || signal.disagrees(channel);
  };
  return wait_until(channel, peer, has_arrived, [] {}) && check_signal(channel, peer, signal);
}

// Waits until the whole node has signalled `step`. The whole block calls it. Returns false on a
// fault.
JAX_EP_DEVICE bool wait_for_node(const Channel& channel, int step) {
  if (channel.layout().ranks == 1) return true;
  const Topology& topology = channel.topology();
  bool ok = true;
  // The first warp may still be in the release of this rank's own signal, so another one polls.
  block_for_from_middle(topology.node_size - 1, [&](int i) {
    ok = ok && wait_for_neighbour(channel, topology.neighbour(i + 1), step);
  });
  // This barrier orders the acquires before whatever the other threads do next.
  return Block::all(ok);
}

}  // namespace jax_ep
