// Dispatch on one channel. It is a scatter of the tokens, in which each rank gets only those that
// it has rows for, and each of them once. Read it from `run_dispatch`, at the end.
//
// The backend's RowOps moves the rows. Its `stage(call, step)` writes each of the tile's own tokens
// to every `staged_row` that is not null. Its `make_rows(call, step)` makes this rank's rows. Its
// `kMayPlan` and `kHasWeightGrads` let the compiler drop the phases that a kernel will never run.
#pragma once

#include "csrc/ops/dispatch_ends.h"
#include "csrc/ops/small_plan.h"
#include "csrc/ops/weight_grads.h"

namespace jax_ep {

// Returns the K weights of the tile's token `i` of rank `source`. They are the header's last array.
JAX_EP_DEVICE const float* weights_of(const DispatchCall& call, const ScatterStep& step, int source,
                                      int i) {
  const int top_k = call.routing.top_k;
  if (source == step.channel.rank()) return call.weights + step.token(i) * top_k;
  const auto* words = reinterpret_cast<const float*>(step.source(source).words());
  return words + step.array_at(step.header.arrays - 1, top_k) + i * top_k;
}

// Whether this rank's token `i` has a choice on a rank for which `is_there(rank)`.
template <class IsThere>
JAX_EP_DEVICE bool is_routed(const Routing& routing, const Step& step, int i, IsThere is_there) {
  const int32_t* ranks = routing.rank_of + step.token(i) * routing.top_k;
  constexpr int kRun = 8;  // So many loads are in flight together.
  const unsigned size = step.channel.layout().ranks;
  bool any = false;
  JAX_EP_NO_UNROLL
  for (int first = 0; first < routing.top_k; first += kRun) {
    unsigned run[kRun];
    for (int j = 0; j < kRun; ++j) run[j] = ranks[min(first + j, routing.top_k - 1)];
    for (const unsigned rank : run) any |= (rank < size) & is_there(min(rank, size - 1));
  }
  return any;
}

// Gives each token a place in the outbox of each node that it goes to.
JAX_EP_DEVICE void place_in_outboxes(const Routing& routing, const Step& step) {
  const Topology& topology = step.channel.topology();
  step.clear_outboxes();
  Block::sync();
  block_for((topology.nodes - 1) * step.tile.tokens, [&](int index) {
    const auto [other_node, i] = divide(index, step.tile.tokens);
    const int distance = 1 + other_node;
    const auto is_there = [&](int rank) { return topology.routes[rank].distance == distance; };
    step.reserve(topology.forwarder_links[distance], i, is_routed(routing, step, i, is_there));
  });
  Block::sync();
}

// Returns where this rank's token `i` goes in one of the step's targets, or null if it does not.
JAX_EP_DEVICE std::byte* staged_row(const DispatchCall& call, const ScatterStep& step, int i,
                                    int target) {
  if (target > 0) return step.is_read(target) ? step.target(target).find(i, step.tile) : nullptr;
  return call.stages_for(!step.is_read(0)) ? step.target(0).row(i + 1, step.tile) : nullptr;
}

// Returns where token `i` of rank `source` is staged. That is null if it did not come to this node,
// because the plan is corrupted. This counts the token's bytes, so one thread calls it once, and
// only for a token that has rows here.
JAX_EP_DEVICE std::byte* staged_token(const ScatterStep& step, int source, int i) {
  const Route route = step.channel.route(source);
  const Section section = step.source(source);
  count_peer_bytes(step.channel, route.via, step.tile.bytes);
  const bool is_message = step.channel.spans_nodes() && route.source_index > 0;
  return is_message ? section.find(i, step.tile) : section.row(i + 1, step.tile);
}

// Returns false on a fault. If the call `plans`, that small plan travels with the tokens.
template <class RowOps>
JAX_EP_DEVICE bool dispatch_tokens(Channel& channel, const ChannelTokens& tokens,
                                   const DispatchCall& call, SmallPlan& plan, bool plans) {
  const int top_k = call.routing.top_k;
  const bool has_weight_grads = RowOps::kHasWeightGrads && call.wants_weight_grads;
  if (plans && !plan.check_mesh()) return false;
  if (has_weight_grads) clear_weight_grads(channel, tokens, top_k);
  const auto stage = [&](const ScatterStep& step) {
    if (channel.layout().ranks == 1 && !call.fp8.block) return;
    if (channel.spans_nodes()) place_in_outboxes(call.routing, step);
    if (plans) plan.stage(step);
    if (call.weighted) step.write_array(step.header.arrays - 1, top_k, call.weights);
    RowOps::stage(call, step);
  };
  const auto receive = [&](const ScatterStep& step) {
    if (plans) plan.assign(step);
    RowOps::make_rows(call, step);
  };
  if (!scatter_tiles(channel, tokens, call.tiling, stage, receive)) return false;
  if (plans) plan.publish();
  return !has_weight_grads || collect_weight_grads(channel, tokens, call);
}

// Unless `small.channels` is 0, the same launch also makes the small plan `small`.
template <class RowOps>
JAX_EP_DEVICE void run_dispatch(const Comm& comm, int index, const DispatchCall& call,
                                const PlanCall& small) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  const bool plans = RowOps::kMayPlan && small.channels > 0;
  Channel channel(comm, index, call.fingerprint);
  SmallPlan plan(channel, tokens, small);
  const bool is_claimed = claim_channel(channel, false, plans ? nullptr : &call.routing);
  if (plans) {
    prefetch_tokens(call, tokens);
    plan.count();
  }
  run_claimed_dispatch(channel, tokens, call, small, plan, plans, is_claimed,
                       [&] { return dispatch_tokens<RowOps>(channel, tokens, call, plan, plans); });
}

}  // namespace jax_ep
