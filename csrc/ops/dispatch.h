// Dispatch on one channel. Read it from `run_dispatch`, at the end.
//
// A rank stages its tokens, which means that it copies them into its own slot. To its forwarder in
// each other node, it puts the tokens that are routed to that node. Each rank then pulls what it
// needs, once, from a slot in its own node. A slot has a section for each source, and then an
// outbox for each other node.
//
// The backend's RowOps moves the rows. Its `stage(call, step, target)` writes each of the tile's
// own tokens `i` to `target(i)`, unless that is null. Its `pull(call, step)` makes the rows. Its
// `kMayPlan` and `kHasWeightGrads` let the compiler drop the phases that a kernel will never run.
#pragma once

#include "csrc/ops/leaves.h"
#include "csrc/ops/small_plan.h"
#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/pipeline.h"
#include "csrc/protocol/step.h"

namespace jax_ep {

// Returns the tile's columns of this rank's token `i`, in a call with arithmetic.
JAX_EP_DEVICE const std::byte* own_token(const DispatchCall& call, const Step& step, int i) {
  return call.leaf[0].x + (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

// Whether the tokens of `source` are read from a slot. A rank reads its own straight from the input
// arrays, unless it has to cast them to FP8.
JAX_EP_DEVICE bool is_staged(const DispatchCall& call, const Step& step, int source) {
  return source != step.channel.rank() || call.fp8.block;
}

// Returns where token `i` of rank `source` is staged. That is null if it was not sent, because the
// plan is corrupted or dates from before that rank's exclusion. This counts the token's bytes, so
// one thread calls it once, and only for a token that has rows here.
JAX_EP_DEVICE std::byte* staged_token(const Step& step, int source, int i) {
  const Route route = step.channel.route(source);
  if (route.is_excluded()) return nullptr;
  const Section section = step.section(route.buffer, route.source_index);
  count_peer_bytes(step.channel, route.via, step.tile.bytes);
  return route.source_index == 0 ? section.row(i + 1, step.tile) : section.find(i, step.tile);
}

template <class RowOps>
JAX_EP_DEVICE void send_tokens(const DispatchCall& call, const Step& step) {
  const Channel& channel = step.channel;
  const Routing& routing = call.routing;
  for_each_forwarder(channel, [&](int distance, int forwarder, int source) {
    const auto wanted = [&](int i) {
      bool any = false;
      JAX_EP_NO_UNROLL
      for (int k = 0; k < routing.top_k; ++k) {
        const int rank = routing.rank_of[step.token(i) * routing.top_k + k];
        const bool is_rank = rank >= 0 && rank < channel.layout().ranks;
        any |= is_rank && channel.topology().routes[rank].distance == distance;
      }
      return any;
    };
    const Section outbox = step.own_section(channel.layout().extent.sources + distance - 1);
    step.put_tile(forwarder, step.own_section(source), outbox, wanted, [&] {
      RowOps::stage(call, step, [&](int i) { return outbox.find(i, step.tile); });
    });
  });
  if (channel.topology().node_size == 1 && !call.fp8.block) return;
  const Section own = step.own_section(0);
  RowOps::stage(call, step, [&](int i) { return own.row(i + 1, step.tile); });
}

// Prefetches the channel's first tokens, so that they load while the block counts a small plan.
JAX_EP_DEVICE void prefetch_tokens(const DispatchCall& call, const ChannelTokens& tokens) {
  constexpr int kTokens = 8, kBytes = 32 << 10;
  const int64_t bytes = call.quantize ? call.width * size_of(call.element) : call.leaf[0].row_bytes;
  JAX_EP_NO_UNROLL
  for (int i = 0; i < min(tokens.size, kTokens); ++i) {
    Block::prefetch(call.leaf[0].x + tokens.token(i) * bytes, min<int64_t>(bytes, kBytes));
  }
}

// Sends the handshake and the router weights, which travel with step 0.
JAX_EP_DEVICE void open_dispatch(const Channel& channel, const ChannelTokens& tokens,
                                 const DispatchCall& call, bool has_weights) {
  const int top_k = call.routing.top_k;
  put_handshake(channel);
  if (has_weights) scatter_weights(channel, tokens, top_k, call.weights);
  // The weight gradients start as zeros, because no rank of this node will write one for a choice
  // that went to another node.
  for (int source = 0; call.wants_weight_grads && source < channel.topology().sources; ++source) {
    float* weight_grads = channel.weight_grads(channel.own(), source);
    for_each_choice(tokens, top_k, [&](int i, int) { weight_grads[i] = 0; });
  }
}

// This reduce step returns the weight gradients to the tokens' owners. For each choice, at most one
// node has a value other than zero.
JAX_EP_DEVICE bool reduce_weight_grads(const Channel& channel, const ChannelTokens& tokens,
                                       const DispatchCall& call, int step) {
  const int top_k = call.routing.top_k;
  signal_node(channel, step);
  if (!wait_for_node(channel, step)) return false;
  for_each_remote_source(channel, [&](int source, int owner, int distance) {
    put_message(channel, kWeightGradients, step, owner, channel.weight_grads_from(distance),
                channel.weight_grads(channel.own(), source), sizeof(float) * tokens.size * top_k);
  });
  if (!wait_for_forwarders(channel, step, kWeightGradients)) return false;
  const float* own = channel.weight_grads(channel.own(), 0);
  for_each_choice(tokens, top_k, [&](int i, int choice) {
    float dot = own[i];
    for_each_forwarder(
        channel, [&](int distance, int, int) { dot += channel.weight_grads_from(distance)[i]; });
    call.weight_grads[choice] = dot;
  });
  return true;
}

// Returns how many steps it has run, or -1 on a fault.
template <class RowOps>
JAX_EP_DEVICE int run_dispatch_steps(const Channel& channel, const ChannelTokens& tokens,
                                     const DispatchCall& call, const SmallPlan& plan, bool plans,
                                     Part part) {
  if (!plans && tokens.size == 0) return 0;
  if (plans && !plan.open()) return -1;
  const bool has_weights = call.weighted && tokens.size > 0;
  if (part != Part::kRest) open_dispatch(channel, tokens, call, has_weights);

  // `ahead` is what the launch for `Part::kFirstTile` does. That launch must not wait for a peer.
  // Across nodes, forwarding has to wait for messages, so there it is left to the later launches.
  const PhasesDone ahead{1, !channel.spans_nodes()};
  PhasesDone done;
  if (part == Part::kRest) done = {ahead.sent, ahead.forwarded || channel.index() == 0};
  const auto step = [&](int n) { return make_step(channel, tokens, call.tiling, n, n); };
  const MessageKinds opening = kind_bit(kWeights, has_weights) | kind_bit(kPlan, plans);
  const auto send = [&](int n) { send_tokens<RowOps>(call, step(n)); };
  const auto forward = [&](int n) {
    return forward_to_node(channel, n, kind_bit(kTile) | (n == 0 ? opening : 0));
  };
  const auto receive = [&](int n) {
    if (!wait_for_node(channel, n)) return false;
    if (plans && n == 0) plan.assign();
    RowOps::pull(call, step(n));
    return true;
  };

  if (part == Part::kFirstTile) {
    send(0);
    if (ahead.forwarded) signal_node(channel, 0);
    return 0;
  }
  const int steps = call.tiling.size(tokens);
  if (!pipeline(channel, steps, done, send, forward, receive)) return -1;
  if constexpr (RowOps::kHasWeightGrads) {
    if (call.wants_weight_grads)
      return reduce_weight_grads(channel, tokens, call, steps) ? steps + 1 : -1;
  }
  return steps;
}

// Unless `small.channels` is 0, the same launch also makes the small plan `small`.
template <class RowOps>
JAX_EP_DEVICE void run_dispatch(const Comm& comm, int index, const DispatchCall& call,
                                const PlanCall& small, Part part) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  const Channel channel(comm, index, call.fingerprint);
  const SmallPlan plan(channel, tokens, small);
  const bool plans = RowOps::kMayPlan && plan.is_wanted();
  const bool has_excluded = channel.topology().excluded > 0;
  if (plans) prefetch_tokens(call, tokens);
  const bool is_planned = !plans && part == Part::kWhole;
  const int steps = begin_call(channel, part != Part::kWhole, is_planned ? &call.routing : nullptr)
                        ? run_dispatch_steps<RowOps>(channel, tokens, call, plan, plans, part)
                        : -1;
  if (plans) plan.close(steps >= 0);
  if (steps >= 0) end_call(channel, steps);
  if (part == Part::kFirstTile) return;
  if (part == Part::kRest && index == 0 && Block::thread() == 0) comm.control->planning = 0;
  if (steps < 0) return fill_with_nan(call);
  if (__builtin_expect(has_excluded && is_planned, false)) zero_excluded(channel, tokens, call);
  const Gap* gaps = plans ? plan.gaps() : call.routing.gaps;
  zero_gaps(call, gaps, index, plans ? small.channels : comm.layout.channels);
}

}  // namespace jax_ep
