// A channel's messages between nodes. The whole block calls each function.
//
// A rank sends its message n on all its links at once, and only after message n - 1 has arrived on
// all of them. So each message is also a credit: it tells its receiver that the sender has got the
// last one. No call has to wait for a put to complete, or to send an acknowledgement.
#pragma once

#include "csrc/protocol/signals.h"

namespace jax_ep {

// The data of one message. With no bytes, the message is only a signal.
struct Payload {
  void* target;
  const void* source;
  int64_t bytes;
};

// Starts to send `payload(link)` on each link, once the block has written it. Message n - 1 must
// have arrived.
template <class PayloadOf>
JAX_EP_DEVICE void post_messages(const Channel& channel, int message, PayloadOf payload,
                                 bool refuses = false) {
  ChannelState& state = channel.state();
  const Topology& topology = channel.topology();
  // Two messages of a link can be under way together and pass each other, so they alternate between
  // two words. A signal is an add, which must turn the word's last value into the new one.
  const int word = channel.messages_before(message) % 2;
  const Signal signal = Signal::of(channel, channel.messages_before(message + 1), refuses);
  const uint64_t increase = signal.word - state.last_sent[word];
  uint64_t* address = &channel.flags(channel.own(), channel.rank()).message[word];
  const auto put = [&](int i) {
    const Payload data = payload(i + 1);
    return Put{topology.link[i + 1].rank, data.target, data.source, data.bytes, address, increase};
  };
  // The barrier within this call orders every thread's read of `last_sent` before the write below.
  const int stray = Transport::put_all(channel.control(), channel.index(), topology.links - 1, put);
  block_for(topology.links - 1, [&](int i) { count_network_bytes(channel, put(i).bytes); });
  if (Block::thread() != 0) return;
  if (stray >= 0) record_fault(channel, FaultKind::kStrayPut, stray);
  state.last_sent[word] = signal.word;
  state.has_posted = true;
}

// Waits until `message` has arrived on every link. Returns false on a fault.
//
// A scatter waits for its links before it signals its node, and a combine does the opposite. So
// ranks that are in different calls could wait for each other. To end that with the right error, a
// scatter `announces` its call to the node if its first wait is long.
JAX_EP_DEVICE bool wait_for_messages(const Channel& channel, int message, bool announces = false) {
  const Topology& topology = channel.topology();
  const uint64_t count = channel.messages_before(message + 1);
  const auto word_from = [&](int peer) {
    return &channel.flags(channel.own(), peer).message[(count - 1) % 2];
  };
  const auto announce = [&] {
    if (announces) announce_call(channel);
    announces = false;
  };
  bool ok = true;
  block_for(topology.links - 1, [&](int i) {
    const int peer = topology.link[i + 1].rank;
    Signal signal;
    const auto has_arrived = [&] {
      signal = {Transport::peek_signal(word_from(peer))};
      return signal.has_reached(count);
    };
    if (!(ok = ok && wait_until(channel, peer, has_arrived, announce))) return;
    if (__builtin_expect(!signal.disagrees(channel), true)) return;
    Transport::acquire_signal(word_from(peer));
    ok = check_signal(channel, peer, signal);
  });
  if (!Block::all(ok)) return false;
  // The acquires come once all messages are here, so that one flush of the NIC's writes covers them
  // all. Each pairs with the put in `post_messages`.
  block_for(topology.links - 1,
            [&](int i) { Transport::acquire_signal(word_from(topology.link[i + 1].rank)); });
  // This barrier orders the acquires before whatever the other threads do next.
  Block::sync();
  return true;
}

}  // namespace jax_ep
