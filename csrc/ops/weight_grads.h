// How the gradients of combine's weights return from a dispatch to the tokens' owners.
//
// The rank that has a choice's row pushes its dot product to the token's owner, or to the owner's
// forwarder in its node. After the last tile, the forwarders send theirs on.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// Returns an area with a float for each of the channel's choices. A rank has one for each source,
// and then one for each other node.
JAX_EP_DEVICE float* weight_grads_area(const Channel& channel, std::byte* buffer, int area) {
  return channel.layout().weight_grads(buffer, channel.index(), channel.parity(), area);
}

// Returns the area in which the gradients of a rank's weights arrive from the node at `distance`.
JAX_EP_DEVICE float* weight_grads_from(const Channel& channel, int distance) {
  return weight_grads_area(channel, channel.own(), channel.layout().extent.sources + distance - 1);
}

// Returns where to push the K gradients of the tile's token `i` of rank `source`.
JAX_EP_DEVICE float* weight_grads_of(const Step& step, int source, int i, int top_k) {
  const Route route = step.channel.route(source);
  return weight_grads_area(step.channel, route.buffer, route.source_index) +
         (step.tile.first + i) * top_k;
}

// The gradients start as zeros, because no rank of this node will write one for a choice that went
// to another node. This must come before the call's first signal.
JAX_EP_DEVICE void clear_weight_grads(const Channel& channel, const ChannelTokens& tokens,
                                      int top_k) {
  JAX_EP_NO_UNROLL
  for (int source = 0; source < channel.topology().sources; ++source) {
    float* area = weight_grads_area(channel, channel.own(), source);
    block_for(tokens.size * top_k, [&](int i) { area[i] = 0; });
  }
}

// Returns false on a fault.
JAX_EP_DEVICE bool collect_weight_grads(Channel& channel, const ChannelTokens& tokens,
                                        const DispatchCall& call) {
  const Topology& topology = channel.topology();
  const int top_k = call.routing.top_k;
  signal_node(channel, 0);
  if (!wait_for_node(channel, 0)) return false;
  if (channel.spans_nodes()) {
    post_messages(channel, 0, [&](int link) {
      if (link >= topology.sources) return Payload{};
      const int distance = channel.route(topology.link[link].rank).distance;
      return Payload{weight_grads_from(channel, topology.nodes - distance),
                     weight_grads_area(channel, channel.own(), link),
                     int64_t{sizeof(float)} * tokens.size * top_k};
    });
    if (!wait_for_messages(channel, 0)) return false;
  }
  channel.advance(1, 1);

  // For each choice, at most one node has a value other than zero.
  const float* own = weight_grads_area(channel, channel.own(), 0);
  for_each_choice(tokens, top_k, [&](int i, int choice) {
    float dot = own[i];
    JAX_EP_NO_UNROLL
    for (int distance = 1; distance < topology.nodes; ++distance) {
      dot += weight_grads_from(channel, distance)[i];
    }
    call.weight_grads[choice] = dot;
  });
  return true;
}

}  // namespace jax_ep
