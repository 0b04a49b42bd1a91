// A channel's signals within a node, through peer-mapped memory. The whole block calls these.
#pragma once

#include "csrc/protocol/deadline.h"

namespace jax_ep {

// Tells the node's other ranks that this one has done its part of `step`, and of all earlier steps.
// `amend(signal)` may write more fields of each signal before it is released.
template <class Amend>
JAX_EP_DEVICE void signal_node(const Channel& channel, int step, Amend amend) {
  // This barrier orders every thread's reads and writes before the release below.
  Block::sync();
  if (channel.layout().ranks == 1) return;
  const Topology& topology = channel.topology();
  JAX_EP_NO_UNROLL
  for (int i = Block::thread() + 1; i < topology.node_size; i += Block::size()) {
    std::byte* buffer = channel.route(topology.neighbours[i]).buffer;
    Signal* signal = channel.layout().signal(buffer, channel.index(), channel.rank());
    if (step == 0) signal->fingerprint[channel.parity()] = channel.fingerprint();
    amend(*signal);
    // This release pairs with the acquire in `wait_for_neighbour`.
    Atomics::store_release(&signal->step, channel.flag_value(step));
  }
}

JAX_EP_DEVICE void signal_node(const Channel& channel, int step) {
  signal_node(channel, step, [](Signal&) {});
}

// Waits until `peer` has signalled `step`. One thread calls it. At step 0 it also checks that the
// peer, and the ranks that it forwards for, are in the same call as this rank.
JAX_EP_DEVICE bool wait_for_neighbour(const Channel& channel, int peer, int step) {
  Signal* signal = channel.layout().signal(channel.own(), channel.index(), peer);
  // This acquire pairs with the release in `signal_node`.
  const auto has_arrived = [&] {
    return Atomics::load_acquire(&signal->step) >= channel.flag_value(step);
  };
  if (!wait_until(channel, peer, has_arrived)) return false;
  if (step > 0) return true;
  const int parity = channel.parity();
  if (!check_same_call(channel, peer, signal->fingerprint[parity])) return false;
  const int source = signal->mismatched_rank[parity];
  if (source != 0) {
    record_fault(channel, FaultKind::kMismatch, source - 1, signal->mismatched_call[parity]);
  }
  return source == 0;
}

// Waits until the whole node has signalled `step`. Returns false on a fault.
JAX_EP_DEVICE bool wait_for_node(const Channel& channel, int step) {
  if (channel.layout().ranks == 1) return true;
  bool ok = true;
  JAX_EP_NO_UNROLL
  for (int i = Block::thread() + 1; ok && i < channel.topology().node_size; i += Block::size()) {
    ok = wait_for_neighbour(channel, channel.topology().neighbours[i], step);
  }
  // This barrier orders the acquires before whatever the other threads do next.
  return Block::all(ok);
}

}  // namespace jax_ep
