// The phases of dispatch on one channel.
//
// A rank stages its tokens in its own slot, and sends its gateway in each other node those that the
// node wants. Each rank then reads what it needs, once, from a slot in its node. A slot is a
// section for each lane, and then an outbox for each other node.
//
// The Mover has `stage(call, step, target)`, which writes each of the tile's own tokens `i` to
// `target(i)` unless that is null, and `deliver(call, step)`, which makes the rows. Its
// `kMayPlan` and `kMayProbe` keep out of a kernel the phases that it will never run.
#pragma once

#include "csrc/leaves.h"
#include "csrc/pipeline.h"
#include "csrc/small_plan.h"
#include "csrc/step.h"

namespace jax_ep {

// The tile's columns of this rank's token `i`, in a call with arithmetic.
template <class Team>
JAX_EP_WORKER const std::byte* own_token(const DispatchCall& call, const Step<Team>& step, int i) {
  return call.leaf[0].x + (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

// A rank reads its own tokens from their arrays, unless they are cast on the way.
template <class Team>
JAX_EP_WORKER bool is_staged(const DispatchCall& call, const Step<Team>& step, int source) {
  return source != step.channel.rank() || call.fp8.block;
}

// Where token `i` of rank `source` is staged. Null if it was not sent: under a corrupted plan,
// or one from before that rank was excluded. One thread asks, once, and only for a token with rows.
template <class Team>
JAX_EP_WORKER std::byte* take_token(const Step<Team>& step, int source, int i) {
  const Route route = step.channel.route(source);
  if (route.is_excluded()) return nullptr;
  const Section section = step.section(route.buffer, route.lane);
  step.count_bytes(route.via);
  return route.lane == 0 ? section.row(i + 1, step.tile) : section.find(i, step.tile);
}

template <class Team, class Mover>
JAX_EP_WORKER void send_tokens(const DispatchCall& call, const Step<Team>& step) {
  const Channel<Team>& channel = step.channel;
  const Routing& routing = call.routing;
  Courier(channel).for_each_gateway([&](int distance, int gateway, int lane) {
    const auto wanted = [&](int i) {
      bool any = false;
      JAX_EP_ROLLED
      for (int k = 0; k < routing.top_k; ++k) {
        const int rank = routing.rank_of[step.token(i) * routing.top_k + k];
        const bool is_rank = rank >= 0 && rank < channel.layout().ranks;
        any |= is_rank && channel.topology().routes[rank].distance == distance;
      }
      return any;
    };
    const Section outbox = step.own_section(channel.layout().extent.lanes + distance - 1);
    step.post(gateway, step.own_section(lane), outbox, wanted,
              [&] { Mover::stage(call, step, [&](int i) { return outbox.find(i, step.tile); }); });
  });
  if (channel.topology().node_size == 1 && !call.fp8.block) return;
  const Section own = step.own_section(0);
  Mover::stage(call, step, [&](int i) { return own.row(i + 1, step.tile); });
}

// The first tokens can be on their way from memory while a small plan is numbered.
template <class Team>
JAX_EP_WORKER void prefetch_tokens(const DispatchCall& call, const Share& share) {
  constexpr int kTokens = 8, kBytes = 32 << 10;
  const int64_t bytes = call.quantize ? call.width * size_of(call.element) : call.leaf[0].row_bytes;
  JAX_EP_ROLLED
  for (int i = 0; i < lesser(share.size, kTokens); ++i) {
    Team::prefetch(call.leaf[0].x + share.token(i) * bytes, lesser<int64_t>(bytes, kBytes));
  }
}

// What goes with step 0, apart from its tile.
template <class Team>
JAX_EP_WORKER void open_dispatch(const Channel<Team>& channel, const Share& share,
                                 const DispatchCall& call, bool has_weights) {
  const int top_k = call.routing.top_k;
  Courier(channel).post_hello();
  if (has_weights) spread_weights(channel, share, top_k, call.weights);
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

// Returns the steps that it finished, or -1 on a fault.
template <class Team, class Mover>
JAX_EP_WORKER int run_dispatch_steps(const Channel<Team>& channel, const Share& share,
                                     const DispatchCall& call, const SmallPlan<Team>& plan,
                                     bool plans, Part part) {
  if (!plans && share.size == 0) return 0;
  if (plans && !plan.open()) return -1;
  const bool has_weights = call.weighted && share.size > 0;
  if (part != Part::kRest) open_dispatch(channel, share, call, has_weights);

  // Across nodes the relay has to wait for mail, and so is left to the launches that wait.
  const HeadStart ahead{1, !channel.spans_nodes()};
  HeadStart done;
  if (part == Part::kRest) done = {ahead.sent, ahead.relayed || channel.index() == 0};
  const auto step = [&](int n) { return make_step(channel, share, call.tiling, n, n); };
  const Mails opening = mail_if(has_weights, kWeights) | mail_if(plans, kPlan);
  const auto send = [&](int n) { send_tokens<Team, Mover>(call, step(n)); };
  const auto relay = [&](int n) {
    return Courier(channel).relay(n, mail_if(true, kTile) | (n == 0 ? opening : 0));
  };
  const auto receive = [&](int n) {
    if (!channel.wait(n)) return false;
    if (plans && n == 0) plan.assign();
    Mover::deliver(call, step(n));
    return true;
  };

  if (part == Part::kAhead) {
    send(0);
    if (ahead.relayed) channel.signal(0);
    return 0;
  }
  const int steps = call.tiling.size(share);
  if (!pipeline(channel, steps, done, send, relay, receive)) return -1;
  if constexpr (Mover::kMayProbe) {
    if (call.probed) return return_dots(channel, share, call, steps) ? steps + 1 : -1;
  }
  return steps;
}

// `small` is the plan to make on the way, on its channels, unless it has none.
template <class Team, class Mover>
JAX_EP_WORKER void run_dispatch(const Group& group, int index, const DispatchCall& call,
                                const PlanCall& small, Part part) {
  const Share share(group.layout, index, call.routing.tokens);
  const Channel<Team> channel(group, index, call.fingerprint);
  const SmallPlan plan(channel, share, small);
  const bool plans = Mover::kMayPlan && plan.is_wanted();
  const bool has_excluded = channel.topology().excluded > 0;
  if (plans) prefetch_tokens<Team>(call, share);
  const bool is_planned = !plans && part == Part::kWhole;
  const int steps = channel.enter(part != Part::kWhole, is_planned ? &call.routing : nullptr)
                        ? run_dispatch_steps<Team, Mover>(channel, share, call, plan, plans, part)
                        : -1;
  if (plans) plan.close(steps >= 0);
  if (steps >= 0) channel.leave(steps);
  if (part == Part::kAhead) return;
  if (part == Part::kRest && index == 0 && Team::thread() == 0) group.control->planning = 0;
  if (steps < 0) return poison_results<Team>(call);
  if (__builtin_expect(has_excluded && is_planned, false)) zero_excluded(channel, share, call);
  const Gap* gaps = plans ? plan.gaps() : call.routing.gaps;
  zero_gaps<Team>(call, gaps, index, plans ? small.channels : group.layout.channels);
}

}  // namespace jax_ep
