// A channel's messages between nodes. In a group of one node, nothing here sends or waits.
//
// The memory that a put reads is reused only once the receiver is known to have seen its signal. So
// no call has to wait for a put to complete.
#pragma once

#include "csrc/protocol/signals.h"

namespace jax_ep {

// A set of MessageKind, as a bit mask.
using MessageKinds = unsigned;
JAX_EP_HOST_DEVICE constexpr MessageKinds kind_bit(MessageKind kind, bool is_wanted = true) {
  return is_wanted ? 1u << kind : 0;
}

// Calls `use(distance, forwarder, this rank's index among its sources)` for each other node.
template <class Use>
JAX_EP_DEVICE void for_each_forwarder(const Channel& channel, Use use) {
  if (!channel.spans_nodes()) return;
  const Topology& topology = channel.topology();
  JAX_EP_NO_UNROLL
  for (int distance = 1; distance < topology.nodes; ++distance) {
    use(distance, topology.forwarders[distance], topology.index_at_forwarder[distance]);
  }
}

// Calls `use(its index, its rank, the distance from its node to this one)` for each source that
// this rank forwards for.
template <class Use>
JAX_EP_DEVICE void for_each_remote_source(const Channel& channel, Use use) {
  if (!channel.spans_nodes()) return;
  const Topology& topology = channel.topology();
  JAX_EP_NO_UNROLL
  for (int source = 1; source < topology.sources; ++source) {
    const int rank = topology.source_ranks[source];
    use(source, rank, topology.nodes - channel.route(rank).distance);
  }
}

JAX_EP_DEVICE MessageSignals& signals_of(const Channel& channel, int rank) {
  return *channel.layout().message_signals(channel.own(), channel.index(), rank);
}

JAX_EP_DEVICE uint64_t* signal_word(const Channel& channel, SignalWords& words, MessageKind kind,
                                    int step) {
  if (kind != kTile) return &words.once[kind][channel.parity()];
  return &words.tile[channel.layout().slot_of(channel.flag_value(step))];
}

// Starts a put of what the block has written at `source`. The whole block calls it.
JAX_EP_DEVICE void put_message(const Channel& channel, MessageKind kind, int step, int to,
                               void* target, const void* source, int64_t bytes) {
  uint64_t* sent = signal_word(channel, signals_of(channel, to).sent, kind, step);
  uint64_t* signal = signal_word(channel, signals_of(channel, channel.rank()).arrived, kind, step);
  // The barriers within the put order every thread's read of `sent` before the write below.
  const bool is_sent =
      Transport::put_with_signal(channel.control(), channel.index(), to, target, source, bytes,
                                 signal, channel.flag_value(step) - *sent);
  if (Block::thread() != 0) return;
  if (!is_sent) record_fault(channel, FaultKind::kStrayPut, to);
  *sent = channel.flag_value(step);
  count_network_bytes(channel, bytes);
}

// Tells this rank's forwarders which call it is in.
JAX_EP_DEVICE void put_handshake(const Channel& channel) {
  if (!channel.spans_nodes()) return;
  Handshake* handshake = channel.handshake(channel.own(), channel.rank());
  if (Block::thread() == 0) handshake->fingerprint = channel.fingerprint();
  for_each_forwarder(channel, [&](int, int forwarder, int) {
    put_message(channel, kHandshake, 0, forwarder, handshake, handshake, sizeof(Handshake));
  });
}

// Waits for one message from rank `from`. One thread calls it. Returns false on a fault.
JAX_EP_DEVICE bool wait_for_message(const Channel& channel, MessageKind kind, int step, int from) {
  return wait_until(channel, from, [&] {
    // This test pairs with the put in `put_message`.
    uint64_t* signal = signal_word(channel, signals_of(channel, from).arrived, kind, step);
    return Transport::test_signal(signal, channel.flag_value(step));
  });
}

// Waits for a message of each kind from `ranks[1]` to `ranks[count - 1]`.
JAX_EP_DEVICE bool wait_for_messages(const Channel& channel, int step, MessageKinds kinds,
                                     const int16_t* ranks, int count) {
  bool ok = true;
  JAX_EP_NO_UNROLL
  for (int i = Block::thread() + 1; i < count; i += Block::size()) {
    for (int kind = 0; ok && kind <= kTile; ++kind) {
      if (kinds >> kind & 1) ok = wait_for_message(channel, MessageKind{kind}, step, ranks[i]);
    }
  }
  // This barrier orders the tests before whatever the other threads do next.
  return Block::all(ok);
}

// Returns false unless all of this rank's sources are in the same call as it. It passes a mismatch
// on to the node's ranks, so that they need not wait for the deadline.
JAX_EP_DEVICE bool check_handshakes(const Channel& channel) {
  bool ok = true;
  JAX_EP_NO_UNROLL
  for (int i = Block::thread() + 1; ok && i < channel.topology().sources; i += Block::size()) {
    const int rank = channel.topology().source_ranks[i];
    ok = wait_for_message(channel, kHandshake, 0, rank) &&
         check_same_call(channel, rank, channel.handshake(channel.own(), rank)->fingerprint);
  }
  if (Block::all(ok)) return true;
  // Another channel may have found the mismatch first, and may still be writing the record. In
  // that case it is that channel which tells the node.
  Fault& fault = channel.control().host->fault;
  // This acquire pairs with the release in `record_fault`.
  const bool is_written = Atomics::load_acquire(&fault.epoch) == kEveryEpoch;
  if (Block::all(is_written && fault.kind == FaultKind::kMismatch)) {
    signal_node(channel, 0, [&](Signal& signal) {
      signal.mismatched_call[channel.parity()] = fault.theirs;
      signal.mismatched_rank[channel.parity()] = fault.peer + 1;
    });
  }
  return false;
}

// Waits for the sources' messages of `step`, and then signals the node, whose ranks may pull them
// from this buffer. Step 0 first checks the sources' handshakes. Returns false on a fault.
JAX_EP_DEVICE bool forward_to_node(const Channel& channel, int step, MessageKinds kinds) {
  if (channel.spans_nodes()) {
    const Topology& topology = channel.topology();
    if (step == 0 && !check_handshakes(channel)) return false;
    if (!wait_for_messages(channel, step, kinds, topology.source_ranks, topology.sources)) {
      return false;
    }
  }
  signal_node(channel, step);
  return true;
}

// Waits for a message from each of this rank's forwarders. Returns false on a fault.
JAX_EP_DEVICE bool wait_for_forwarders(const Channel& channel, int step, MessageKind kind) {
  const Topology& topology = channel.topology();
  return !channel.spans_nodes() ||
         wait_for_messages(channel, step, kind_bit(kind), topology.forwarders, topology.nodes);
}

}  // namespace jax_ep
