// Combine on one channel, in one node. Read it from `run_combine`, at the end.
//
// Each rank pushes one sum to the owner of each token that it has rows of. The owner adds its own
// rows first, unrounded, and then the others' sums in a fixed order.
//
// The backend's RowOps moves the rows. Its `push_sums(call, step)` fills the inboxes that
// `reserve_inbox` gives. Its `add_up(call, step)` adds the addend, and writes `y`.
#pragma once

#include "csrc/ops/invalid_ids.h"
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

// A rank pushes its sums for each step before it adds up those of the step before, so that it has
// work while its signal travels. Returns false on a fault.
template <class RowOps>
JAX_EP_DEVICE bool reduce_tiles(Channel& channel, const ChannelTokens& tokens,
                                const CombineCall& call) {
  const auto step = [&](int n) {
    return ReduceStep{{channel, tokens, call.tiling.tile(tokens, n), n}, call.inboxes};
  };
  const int steps = call.tiling.size(tokens);
  JAX_EP_NO_UNROLL
  for (int n = 0; n <= steps; ++n) {
    if (n < steps && channel.topology().node_size > 1) {
      RowOps::push_sums(call, step(n));
      signal_node(channel, n);
    }
    if (n == 0) continue;
    // A rank that is alone uses no slot, so its warps need not keep in step.
    if (channel.layout().ranks > 1 && !wait_for_node(channel, n - 1)) return false;
    RowOps::add_up(call, step(n - 1));
  }
  channel.advance(steps);
  return true;
}

JAX_EP_DEVICE void fill_with_nan(const CombineCall& call) {
  Block::fill(call.y, call.routing.tokens * call.width * size_of(call.element), kNanBits);
}

// Counts one of this rank's choices if it is for an excluded rank.
JAX_EP_DEVICE void count_if_excluded(const Channel& channel, const Routing& routing, int choice) {
  const int rank = routing.rank_of[choice];
  if (rank < 0 || rank >= channel.layout().ranks || !channel.route(rank).is_excluded()) return;
  Atomics::add(&channel.control().stats.excluded_choices, 1);
}

// Fills the result with NaN unless the call is `ok`, and counts the choices for excluded ranks.
JAX_EP_DEVICE void close_combine(const Channel& channel, const ChannelTokens& tokens,
                                 const CombineCall& call, bool ok) {
  if (__builtin_expect(ok && channel.topology().excluded == 0, true)) return;
  if (!ok) return fill_with_nan(call);
  if (tokens.slice > 0) return;
  for_each_choice(tokens, call.routing.top_k,
                  [&](int, int choice) { count_if_excluded(channel, call.routing, choice); });
}

template <class RowOps>
JAX_EP_DEVICE void run_combine(const Comm& comm, int index, const CombineCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  if (tokens.size == 0) return;
  Channel channel(comm, index, call.fingerprint, call.routing.serial);
  const InvalidIds invalid(call, tokens, 0, tokens.size);
  const bool ok = run_call(channel, &call.routing, [&] {
    if (call.gathers_weights && !gather_weights(channel, tokens, call)) return false;
    return reduce_tiles<RowOps>(channel, tokens, call);
  });
  invalid.fill_with_nan(0, call.width);
  close_combine(channel, tokens, call, ok);
}

}  // namespace jax_ep
