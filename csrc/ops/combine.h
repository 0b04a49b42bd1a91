// Combine on one channel. Read it from `run_combine`, at the end.
//
// Each rank pushes one sum for each token that it has rows of. A forwarder adds up its node's sums,
// and sends the total to the token's owner. Whoever adds takes its own rows first, unrounded, and
// then the others' sums in a fixed order.
//
// The backend's RowOps moves the rows. Its `push_sums(call, step)` fills the inboxes that
// `reserve_inbox` gives. Its `add_up<kIsOwner>(call, step)` writes each token's total: an owner
// adds the addend and writes a row of `y`, and a forwarder writes the wire's format where
// `reserve_total` says.
#pragma once

#include "csrc/ops/partial_sums.h"
#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/scatter.h"

namespace jax_ep {

// Returns the offset of the tile's columns of token `i` in an array like `y`.
JAX_EP_DEVICE int64_t token_offset(const CombineCall& call, const Step& step, int i) {
  return (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

// Returns the K weights of the tile's token `i` of rank `source`.
JAX_EP_DEVICE const float* weights_of(const CombineCall& call, const Step& step, int source,
                                      int i) {
  return (call.weight_of ? call.weight_of : call.weights) +
         call.routing.choice(source, step.token(i));
}

// Only a token's owner has its router weights, and the ranks that hold its rows need them to sum.
// Returns false on a fault.
JAX_EP_DEVICE bool gather_weights(Channel& channel, const ChannelTokens& tokens,
                                  const CombineCall& call) {
  const bool ok = scatter_tiles(
      channel, tokens, call.weights_tiling,
      [&](const ScatterStep& step) { step.write_array(0, call.routing.top_k, call.weights); },
      [&](const ScatterStep& step) {
        step.gather_array(0, call.routing, call.weights, call.weight_of);
      });
  Block::sync();
  return ok;
}

// Adds up the remote sources' tokens into the outboxes, and sends them after the tile's last such
// step. Returns false on a fault.
template <class RowOps>
JAX_EP_DEVICE bool forward_totals(const CombineCall& call, const ReduceStep& step, bool is_last) {
  // The remote sources' tokens follow the owner's, so this is the tile's first step that has any.
  if (step.first <= step.tile.tokens) {
    step.clear_outboxes();
    Block::sync();
  }
  RowOps::template add_up<false>(call, step);
  if (!is_last) return true;
  if (step.message > 0 && !wait_for_messages(step.channel, step.message - 1)) return false;
  step.post_outboxes([&](int link) { return link < step.channel.topology().sources; });
  return true;
}

// Adds up the sums of one step, once they have arrived. Returns false on a fault.
template <class RowOps>
JAX_EP_DEVICE bool receive_sums(const CombineCall& call, const ReduceOrder& order,
                                const ReduceStep& step) {
  const Channel& channel = step.channel;
  if (!wait_for_node(channel, step.number)) return false;
  if (channel.spans_nodes()) {
    const bool is_last = order.is_last_of_its_kind(step);
    if (step.is_for_forwarders() && !forward_totals<RowOps>(call, step, is_last)) return false;
    if (!step.is_for_owners()) return true;
    // `forward_totals` has waited for the messages of every tile but the last.
    const bool must_wait = step.message == order.tiles() - 1 && step.first == 0;
    if (must_wait && !wait_for_messages(channel, step.message)) return false;
  }
  RowOps::template add_up<true>(call, step);
  return true;
}

// A rank pushes its sums for each step before it adds up those of the step before, so that it has
// work while its signal travels. Returns false on a fault.
template <class RowOps>
JAX_EP_DEVICE bool reduce_tiles(Channel& channel, const ChannelTokens& tokens,
                                const CombineCall& call) {
  const ReduceOrder order(channel, tokens, call);
  ReduceOrder::Position pushed = order.begin(), added = pushed;
  int n = 0;
  JAX_EP_NO_UNROLL
  for (;; ++n) {
    const bool has_more = !order.is_end(pushed);
    if (has_more && channel.topology().node_size > 1) {
      RowOps::push_sums(call, order.step(pushed, n));
      signal_node(channel, n);
    }
    if (n > 0 && !receive_sums<RowOps>(call, order, order.step(added, n - 1))) return false;
    if (!has_more) break;
    added = pushed;
    pushed = order.next(pushed);
  }
  channel.advance(n, order.tiles());
  return true;
}

// Fills the result with NaN unless the call is `ok`, and counts the choices for excluded ranks.
JAX_EP_DEVICE void close_combine(const Channel& channel, const ChannelTokens& tokens,
                                 const CombineCall& call, bool ok) {
  const Routing& routing = call.routing;
  if (__builtin_expect(ok && channel.topology().excluded == 0, true)) return;
  if (!ok)
    return Block::fill(call.y, routing.tokens * call.width * size_of(call.element), kNanBits);
  if (tokens.slice > 0) return;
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
  Channel channel(comm, index, call.fingerprint);
  const bool ok = run_call(channel, &call.routing, [&] {
    if (call.gathers_weights && !gather_weights(channel, tokens, call)) return false;
    return reduce_tiles<RowOps>(channel, tokens, call);
  });
  close_combine(channel, tokens, call, ok);
}

}  // namespace jax_ep
