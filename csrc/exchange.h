// The phases of dispatch and combine on one channel. A backend supplies the Mover, which moves the
// rows of a tile; the order of the phases and all the waiting are here.
#pragma once

#include "csrc/calls.h"
#include "csrc/channel.h"
#include "csrc/tiling.h"

namespace jax_ep {

// What a Mover is given for one step.
template <class Team>
struct Step {
  const Channel<Team>& channel;
  const Share& share;
  Tile tile;
  int number;

  // Of the tile's token `i`: its index in the call, and where its K scalars start in the channel's.
  JAX_EP_WORKER int token(int i) const { return share.token(tile.first + i); }
  JAX_EP_WORKER int scalars(int i, int top_k) const { return (tile.first + i) * top_k; }
};

// Calls `visit(index in the channel's scalars, index in a [T, K] array)` for the share's choices.
template <class Team, class Visit>
JAX_EP_WORKER void for_each_choice(const Share& share, int top_k, Visit visit) {
  for (int i = Team::thread(); i < share.size * top_k; i += Team::size()) {
    visit(i, share.token(i / top_k) * top_k + i % top_k);
  }
}

template <class Team>
JAX_EP_WORKER void publish_weights(const Channel<Team>& channel, const Share& share, int top_k,
                                   const float* weights) {
  float* published = channel.weights(channel.rank());
  for_each_choice<Team>(share, top_k, [&](int i, int choice) { published[i] = weights[choice]; });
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

// `plan_and_dispatch` sends the first tile ahead, under the signal that also carries the ids, and
// runs the rest once the plan is made.
enum class Part { kWhole, kAhead, kRest };

// Each rank stages its tokens in its own ring; each peer reads those that it needs, once.
template <class Team, class Mover>
JAX_EP_WORKER bool run_dispatch_steps(Channel<Team>& channel, const Share& share,
                                      const DispatchCall& call, Part part) {
  if (share.size == 0) {
    channel.leave(0);
    return true;
  }
  const Layout& layout = channel.layout();
  const int top_k = call.routing.top_k;
  const Tiling tiling(share.size, call.width, size_of(call.element), dispatch_room(layout));
  const auto stage = [&](int tile, int step) {
    if (layout.ranks > 1) Mover::stage(call, {channel, share, tiling[tile], step});
  };
  const auto deliver = [&](int tile, int step) {
    Mover::deliver(call, {channel, share, tiling[tile], step});
  };

  float* dots = channel.dots(channel.rank());
  if (part != Part::kRest) {
    if (call.weighted) publish_weights(channel, share, top_k, call.weights);
    // No rank writes the dot of a choice that went nowhere.
    if (call.probed) for_each_choice<Team>(share, top_k, [&](int i, int) { dots[i] = 0; });
  }
  if (part == Part::kAhead) {
    stage(0, 0);
    channel.signal(0);
    channel.leave(0);
    return true;
  }

  int steps = tiling.size();
  if (!pipeline(channel, 0, steps, part == Part::kRest, stage, deliver)) return false;
  if (call.probed) {
    // One more step tells each owner that its dots are all written.
    if (!channel.meet(steps++)) return false;
    for_each_choice<Team>(share, top_k, [&](int i, int choice) { call.dots[choice] = dots[i]; });
  }
  channel.leave(steps);
  return true;
}

template <class Team, class Mover>
JAX_EP_WORKER void run_dispatch(const Group& group, int index, const DispatchCall& call,
                                Part part) {
  const Routing& routing = call.routing;
  const Share share(group.layout, index, routing.tokens);
  Channel<Team> channel(group, index, call.fingerprint);
  const bool ok = channel.enter(part != Part::kWhole) &&
                  run_dispatch_steps<Team, Mover>(channel, share, call, part);
  if (part == Part::kAhead) return;
  if (part == Part::kRest && index == 0 && Team::thread() == 0) group.control->planning = 0;
  if (ok) {
    if (call.has_rows()) zero_gaps<Team>(call, share);
    return;
  }
  if (call.has_rows()) Team::fill(call.rows, routing.capacity * call.row_bytes(), call.poison);
  if (call.probed) Team::fill(call.dots, sizeof(float) * routing.tokens * routing.top_k, kPoison);
}

// Each rank writes one partial sum for a token into its owner's ring; the owner adds them up.
template <class Team, class Mover>
JAX_EP_WORKER bool run_combine_steps(Channel<Team>& channel, const Share& share,
                                     const CombineCall& call) {
  const Layout& layout = channel.layout();
  const Tiling tiling(share.size, call.width, size_of(call.wire), combine_room(layout));
  const auto send = [&](int tile, int step) {
    if (layout.ranks > 1) Mover::send_partials(call, {channel, share, tiling[tile], step});
  };
  const auto add = [&](int tile, int step) {
    Mover::add_partials(call, {channel, share, tiling[tile], step});
  };

  int steps = 0;
  if (call.weighted) {
    // The weights are at the tokens' owners, and are needed where the rows are.
    publish_weights(channel, share, call.routing.top_k, call.weights);
    if (!channel.meet(steps++)) return false;
  }
  if (!pipeline(channel, steps, tiling.size(), 0, send, add)) return false;
  channel.leave(steps + tiling.size());
  return true;
}

template <class Team, class Mover>
JAX_EP_WORKER void run_combine(const Group& group, int index, const CombineCall& call) {
  const Share share(group.layout, index, call.routing.tokens);
  if (share.size == 0) return;
  Channel<Team> channel(group, index, call.fingerprint);
  if (channel.enter(false) && run_combine_steps<Team, Mover>(channel, share, call)) return;
  Team::fill(call.y, call.routing.tokens * call.width * size_of(call.element), kPoison);
}

}  // namespace jax_ep
