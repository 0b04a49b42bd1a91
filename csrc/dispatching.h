// The phases of dispatch on one channel.
//
// A rank stages its tokens in its own slot, and sends its gateway in each other node those that the
// node wants. Each rank then reads what it needs, once, from a slot in its node. A slot is a
// section for each lane, and then an outbox for each other node.
//
// The Mover has `copy(call, step, section, packed)`, which copies the tile's own tokens to their
// places in a section, or all of them in order, and `deliver(call, step)`, which makes the rows.
#pragma once

#include "csrc/pipeline.h"
#include "csrc/step.h"

namespace jax_ep {

// `plan_and_dispatch` sends the first tile ahead, beside the ids, and the rest once the plan is
// made.
enum class Part { kWhole, kAhead, kRest };

// A dispatch stages little enough at a time that it is still in the L2 cache when it is read.
JAX_EP_WORKER int64_t dispatch_section_bytes(const Layout& layout) {
  constexpr int64_t kStagedBytes = 128 << 10;
  const int sections = layout.extent.lanes + layout.extent.nodes - 1;
  return lesser(layout.slot_bytes / sections / kAlignment * kAlignment,
                kHeaderBytes + kStagedBytes);
}

template <class Team>
JAX_EP_WORKER const std::byte* own_token(const DispatchCall& call, const Step<Team>& step, int i) {
  return call.x + (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

// The tile's columns of token `i` of rank `source`. Null if it was not sent, under a corrupted
// plan.
template <class Team>
JAX_EP_WORKER const std::byte* find_token(const DispatchCall& call, const Step<Team>& step,
                                          int source, int i) {
  if (source == step.channel.rank()) return own_token(call, step, i);
  const Route route = step.channel.route(source);
  const Section section = step.section(route.buffer, route.lane);
  return route.lane == 0 ? section.row(i + 1, step.tile) : section.find(i, step.tile);
}

template <class Team, class Mover>
JAX_EP_WORKER void send_tokens(const DispatchCall& call, const Step<Team>& step) {
  const Channel<Team>& channel = step.channel;
  const Routing& routing = call.routing;
  Courier(channel).for_each_gateway([&](int distance, int gateway, int lane) {
    const auto wanted = [&](int i) {
      bool any = false;
      for (int k = 0; k < routing.top_k; ++k) {
        const int rank = routing.rank_of[step.token(i) * routing.top_k + k];
        const bool is_rank = rank >= 0 && rank < channel.layout().ranks;
        any |= is_rank && channel.topology().routes[rank].distance == distance;
      }
      return any;
    };
    const Section outbox = step.own_section(channel.layout().extent.lanes + distance - 1);
    step.post(gateway, step.own_section(lane), outbox, wanted,
              [&] { Mover::copy(call, step, outbox, true); });
  });
  if (channel.topology().node_size > 1) Mover::copy(call, step, step.own_section(0), false);
}

// What goes with step 0, apart from its tile.
template <class Team>
JAX_EP_WORKER void open_dispatch(const Channel<Team>& channel, const Share& share,
                                 const DispatchCall& call) {
  const int top_k = call.routing.top_k;
  Courier(channel).post_hello();
  if (call.weighted) spread_weights(channel, share, top_k, call.weights);
  // No rank of the node writes the dot of a choice that went elsewhere or nowhere.
  for (int lane = 0; call.probed && lane < channel.topology().lanes; ++lane) {
    float* dots = channel.dots(channel.own(), lane);
    for_each_choice<Team>(share, top_k, [&](int i, int) { dots[i] = 0; });
  }
}

// A gathering step that brings the dots home. At most one node has more than zero for a choice.
template <class Team>
JAX_EP_WORKER bool return_dots(const Channel<Team>& channel, const Share& share,
                               const DispatchCall& call, int step) {
  const Courier courier(channel);
  const int top_k = call.routing.top_k;
  channel.signal(step);
  if (!channel.wait(step)) return false;
  courier.for_each_lane([&](int lane, int owner, int distance) {
    courier.post(kDots, step, owner, channel.dots_from(distance), channel.dots(channel.own(), lane),
                 sizeof(float) * share.size * top_k);
  });
  if (!courier.collect_replies(step, kDots)) return false;
  const float* own = channel.dots(channel.own(), 0);
  for_each_choice<Team>(share, top_k, [&](int i, int choice) {
    float dot = own[i];
    courier.for_each_gateway(
        [&](int distance, int, int) { dot += channel.dots_from(distance)[i]; });
    call.dots[choice] = dot;
  });
  return true;
}

// Zeroes this channel's part of the padding and of the tail.
template <class Team>
JAX_EP_WORKER void zero_gaps(const DispatchCall& call, const Share& share) {
  const Routing& routing = call.routing;
  const auto zero = [&](int gap, int part, int parts) {
    const int64_t begin = greater(routing.gaps[2 * gap], 0);
    const int64_t rows = lesser(routing.gaps[2 * gap + 1], routing.capacity) - begin;
    if (rows <= 0) return;
    const int64_t from = begin + rows * part / parts, to = begin + rows * (part + 1) / parts;
    Team::fill(call.rows + from * call.row_bytes(), (to - from) * call.row_bytes(), 0);
  };
  for (int l = share.channel; l < routing.local_experts; l += share.channels) zero(l, 0, 1);
  if (call.zero_tail) zero(routing.local_experts, share.channel, share.channels);
}

// Returns the steps that it finished, or -1 on a fault.
template <class Team, class Mover>
JAX_EP_WORKER int run_dispatch_steps(const Channel<Team>& channel, const Share& share,
                                     const DispatchCall& call, Part part) {
  if (share.size == 0) return 0;
  const int64_t section_bytes = dispatch_section_bytes(channel.layout());
  const Tiling tiling(share.size, call.width, size_of(call.element), section_bytes);
  const auto step = [&](int n) { return Step<Team>{channel, share, tiling[n], n, section_bytes}; };
  const auto send = [&](int n) { send_tokens<Team, Mover>(call, step(n)); };
  const auto relay = [&](int n) {
    return Courier(channel).relay(n, mail_if(true, kTile) | mail_if(call.weighted && !n, kWeights));
  };
  const auto receive = [&](int n) {
    if (!channel.wait(n)) return false;
    Mover::deliver(call, step(n));
    return true;
  };

  if (part != Part::kRest) open_dispatch(channel, share, call);
  if (part == Part::kAhead) {
    send(0);
    // Across nodes the relay has to wait for mail, and so is left to the launches that wait.
    if (!channel.spans_nodes()) channel.signal(0);
    return 0;
  }
  HeadStart done;
  if (part == Part::kRest) done = {1, !channel.spans_nodes() || channel.index() == 0};
  const int steps = tiling.size();
  if (!pipeline(channel, steps, done, send, relay, receive)) return -1;
  if (!call.probed) return steps;
  return return_dots(channel, share, call, steps) ? steps + 1 : -1;
}

template <class Team, class Mover>
JAX_EP_WORKER void run_dispatch(const Group& group, int index, const DispatchCall& call,
                                Part part) {
  const Routing& routing = call.routing;
  const Share share(group.layout, index, routing.tokens);
  const Channel<Team> channel(group, index, call.fingerprint);
  const int steps = channel.enter(part != Part::kWhole)
                        ? run_dispatch_steps<Team, Mover>(channel, share, call, part)
                        : -1;
  if (steps >= 0) channel.leave(steps);
  if (part == Part::kAhead) return;
  if (part == Part::kRest && index == 0 && Team::thread() == 0) group.control->planning = 0;
  if (steps >= 0) {
    if (call.has_rows()) zero_gaps<Team>(call, share);
    return;
  }
  if (call.has_rows()) Team::fill(call.rows, routing.capacity * call.row_bytes(), call.poison);
  if (call.probed) Team::fill(call.dots, sizeof(float) * routing.tokens * routing.top_k, kPoison);
}

}  // namespace jax_ep
