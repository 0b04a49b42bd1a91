// The maximum of one integer over a group. It is one scatter step on channel 0, and so also a
// barrier: no rank gets the result until all have arrived.
#pragma once

#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/loops.h"
#include "csrc/protocol/messages.h"

namespace jax_ep {

// Gives thread 0 the group's maximum in `result`. The whole block calls it, after `begin_call`. It
// also ends the call, unless it returns false for a fault.
JAX_EP_DEVICE bool exchange_max(const Channel& channel, int32_t value, int32_t& result) {
  // The value travels in the handshake. Each rank then pulls it from the rank itself, or from that
  // rank's forwarder in this node.
  if (Block::thread() == 0) channel.handshake(channel.own(), channel.rank())->value = value;
  put_handshake(channel);
  if (!forward_to_node(channel, 0, 0) || !wait_for_node(channel, 0)) return false;
  int32_t largest = kNoResult;
  block_for(channel.layout().ranks, [&](int rank) {
    const Route route = channel.route(rank);
    if (!route.is_excluded()) largest = max(largest, channel.handshake(route.buffer, rank)->value);
  });
  result = Block::reduce_max(largest);
  end_call(channel, 1);
  return true;
}

JAX_EP_DEVICE void run_max(const Comm& comm, const MaxCall& call) {
  const Channel channel(comm, 0, call.fingerprint);
  int32_t result = kNoResult;
  if (begin_call(channel, false)) exchange_max(channel, *call.value, result);
  if (Block::thread() == 0) *call.result = result;
}

}  // namespace jax_ep
