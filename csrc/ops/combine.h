// Combine on one channel. Read it from `run_combine`, at the end.
//
// A rank sums its rows of a token, and pushes the sum into the slot of the token's owner, or of the
// owner's forwarder in this node. A forwarder adds up its node's sums, and puts the total to the
// owner. Whoever adds takes its own rows first, unrounded, and then the sections in order.
//
// A slot has an inbox for each other node, with the farthest first. Then, for each source, it has
// an inbox for each rank of this node. The inbox that would be this rank's own serves as the outbox
// to that source.
//
// The backend's RowOps moves the rows. Its `push_sums(call, step)` fills the inboxes that
// `reserve_inbox` gives. Its `add_up<kIsOwner>(call, step, owner, inboxes, target)` writes the
// total of each token `i` of `owner` to `target(i)`, unless that is null. The owner adds the addend
// and writes a row of `y`; a forwarder writes the wire's format.
#pragma once

#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/pipeline.h"
#include "csrc/protocol/step.h"

namespace jax_ep {

// Consecutive sections of this rank's slot, into which other ranks have written their sums. The one
// at index `own` is this rank's, and holds no sum to add.
struct Inboxes {
  std::byte* first;
  int64_t bytes;
  int count, own;

  JAX_EP_DEVICE Section operator[](int index) const { return {first + index * bytes}; }
};

JAX_EP_DEVICE int first_inbox(const Step& step, int source) {
  return step.channel.layout().extent.nodes - 1 + source * step.channel.topology().node_size;
}

// Notes in this rank's inbox, at the rank that adds up token `i` of `owner`, whether this rank has
// a sum for that token. Returns where to push the sum, or null if there is none or this rank does
// the adding itself. One thread calls it.
JAX_EP_DEVICE std::byte* reserve_inbox(const Step& step, int owner, int i, bool has_sum) {
  const Route route = step.channel.route(owner);
  if (route.via == step.channel.rank()) return nullptr;
  const Section inbox = step.section(
      route.buffer, first_inbox(step, route.source_index) + step.channel.topology().local);
  inbox.place(i) = has_sum ? i + 1 : 0;
  if (!has_sum) return nullptr;
  count_peer_bytes(step.channel, route.via, step.tile.bytes);
  return inbox.row(i + 1, step.tile);
}

// Returns the offset of the tile's columns of token `i` in an array like `y`.
JAX_EP_DEVICE int64_t token_offset(const CombineCall& call, const Step& step, int i) {
  return (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

// Returns the inboxes in which this node's ranks leave sums for `source`. For this rank's own
// tokens, `nodes` adds the inboxes of the other nodes, which lie just before them.
JAX_EP_DEVICE Inboxes inboxes_of(const Step& step, int source, int nodes) {
  const Topology& topology = step.channel.topology();
  return {step.own_section(first_inbox(step, source) - nodes).base, step.section_bytes,
          nodes + topology.node_size, nodes + topology.local};
}

template <class RowOps>
JAX_EP_DEVICE void forward_sums(const CombineCall& call, const Step& step) {
  const Routing& routing = call.routing;
  const Extent& extent = step.channel.layout().extent;
  for_each_remote_source(step.channel, [&](int source, int owner, int distance) {
    const Inboxes inboxes = inboxes_of(step, source, 0);
    const auto wanted = [&](int i) {
      const int32_t* rows = routing.row_of + routing.choice(owner, step.token(i));
      bool any = false;
      JAX_EP_NO_UNROLL
      for (int k = 0; k < routing.top_k; ++k) any |= routing.is_row(rows[k]);
      JAX_EP_NO_UNROLL
      for (int j = 0; j < inboxes.count; ++j) any |= j != inboxes.own && inboxes[j].place(i) != 0;
      return any;
    };
    const Section outbox = inboxes[inboxes.own];
    step.put_tile(owner, step.own_section(extent.nodes - 1 - distance), outbox, wanted, [&] {
      RowOps::template add_up<false>(call, step, owner, inboxes,
                                     [&](int i) { return outbox.find(i, step.tile); });
    });
  });
}

// Returns how many steps it has run, or -1 on a fault.
template <class RowOps>
JAX_EP_DEVICE int run_combine_steps(const Channel& channel, const ChannelTokens& tokens,
                                    const CombineCall& call) {
  // Router weights need a scatter step before the sums. Across nodes that step always runs, because
  // its handshake is how ranks find out that they are in different calls.
  const int first = (call.weighted && channel.layout().ranks > 1) || channel.spans_nodes();
  if (first) {
    put_handshake(channel);
    if (call.weighted) scatter_weights(channel, tokens, call.routing.top_k, call.weights);
    if (!forward_to_node(channel, 0, kind_bit(kWeights, call.weighted)) ||
        !wait_for_node(channel, 0))
      return -1;
  }

  const auto step = [&](int n) { return make_step(channel, tokens, call.tiling, n, first + n); };
  const auto send = [&](int n) {
    if (channel.topology().node_size > 1) RowOps::push_sums(call, step(n));
    signal_node(channel, first + n);
  };
  const auto forward = [&](int n) {
    if (!channel.spans_nodes() || channel.topology().sources == 1) return true;
    if (!wait_for_node(channel, first + n)) return false;
    forward_sums<RowOps>(call, step(n));
    return true;
  };
  const auto receive = [&](int n) {
    if (!wait_for_node(channel, first + n) || !wait_for_forwarders(channel, first + n, kTile))
      return false;
    const Step now = step(n);
    const Inboxes inboxes = inboxes_of(now, 0, channel.topology().nodes - 1);
    RowOps::template add_up<true>(call, now, channel.rank(), inboxes,
                                  [&](int i) { return call.y + token_offset(call, now, i); });
    return true;
  };
  const int steps = call.tiling.size(tokens);
  return pipeline(channel, steps, {}, send, forward, receive) ? first + steps : -1;
}

JAX_EP_DEVICE void count_excluded_choices(const Channel& channel, const ChannelTokens& tokens,
                                          const Routing& routing) {
  for_each_choice(tokens, routing.top_k, [&](int, int choice) {
    const int rank = routing.rank_of[choice];
    if (rank < 0 || rank >= channel.layout().ranks || !channel.route(rank).is_excluded()) return;
    Atomics::add(&channel.control().stats.excluded_choices, 1);
  });
}

template <class RowOps>
JAX_EP_DEVICE void run_combine(const Comm& comm, int index, const CombineCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  if (tokens.size == 0) return;
  const Channel channel(comm, index, call.fingerprint);
  const bool has_excluded = channel.topology().excluded > 0;
  const int steps = begin_call(channel, false, &call.routing)
                        ? run_combine_steps<RowOps>(channel, tokens, call)
                        : -1;
  if (__builtin_expect(has_excluded && steps >= 0, false))
    count_excluded_choices(channel, tokens, call.routing);
  if (steps >= 0) return end_call(channel, steps);
  Block::fill(call.y, call.routing.tokens * call.width * size_of(call.element), kNanBits);
}

}  // namespace jax_ep
