// A small plan, which is made in the same launch as its dispatch.
//
// The blocks of one rank cannot wait for each other, so each makes the part of the plan that its
// own channel needs. It counts all the rank's choices as one piece. The counts and the keys of its
// own tokens travel in the tiles' headers, as do any router weights. Every channel then sizes the
// same groups, and assigns rows to its own tokens of every rank.
#pragma once

#include "csrc/ops/small_plan_groups.h"

namespace jax_ep {

class SmallPlan : public SmallPlanGroups {
 public:
  JAX_EP_DEVICE SmallPlan(const Channel& channel, const ChannelTokens& tokens, const PlanCall& call)
      : SmallPlanGroups(channel, tokens, call, memory()) {}

  // Counts the choices. It uses neither the channel's state nor a buffer, so it can run while the
  // channel is being claimed.
  JAX_EP_DEVICE void count() {
    const int top_k = call_.routing.top_k;
    load_position();
    Block::histogram(
        call_.routing.tokens * top_k, 2 * count_words(call_),
        [&](int choice) { return bin_of(call_.ids[choice], call_.experts); },
        [&](int bin, int count) { memory().own_counts[bin] = count; }, tokens_.size * top_k,
        [&](int i) { return tokens_.choice(i, top_k); },
        [&](int i, int bin, int index) {
          memory().keys[i] = make_key(call_, tokens_.choice(i, top_k), bin, index);
        });
  }

  // Writes the plan's part of a tile's headers.
  JAX_EP_DEVICE void stage(const ScatterStep& step) const {
    const int top_k = call_.routing.top_k, words = step.header.words;
    const uint16_t* counts = memory().own_counts;
    step.write_header(0, words + step.tile.tokens * top_k, [&](int i) -> uint32_t {
      if (i < words) return counts[2 * i] | uint32_t{counts[2 * i + 1]} << 16;
      return memory().keys[step.tile.first * top_k + i - words];
    });
    if (call_.routing.weight_of) step.write_array(1, top_k, call_.weights);
  }

  // Makes the tile's part of `row_of`, once the step has arrived.
  JAX_EP_DEVICE void assign(const ScatterStep& step) {
    const Routing& routing = call_.routing;
    const int choices = channel_.layout().ranks * step.tile.tokens * routing.top_k;
    // The last threads load the first keys while the first threads load the counts.
    int i = Block::size() - 1 - Block::thread();
    Choice next = i < choices ? load_choice(step, i) : Choice{};
    if (step.number == 0) {
      size([&](int source, int expert) {
        const auto* theirs = reinterpret_cast<const uint16_t*>(step.source(source).base);
        return (source == channel_.rank() ? memory().own_counts : theirs)[expert];
      });
    }
    JAX_EP_NO_UNROLL
    while (i < choices) {
      *next.row = row_of(next.source, next.key);
      if ((i += Block::size()) < choices) next = load_choice(step, i);
    }
    if (routing.weight_of) step.gather_array(1, routing, call_.weights, routing.weight_of);
    Block::sync();
  }

 private:
  struct Memory : SmallPlanGroups::Memory {
    uint32_t keys[kPiece];  // Those of the channel's choices.
  };

  // One choice of any rank, with its place in `row_of`.
  struct Choice {
    int source;
    uint32_t key;
    int32_t* row;
  };

  JAX_EP_DEVICE static Memory& memory() { return Block::template operation_memory<Memory>(); }

  // Loads choice `i` of the tile, counted over all ranks.
  JAX_EP_DEVICE Choice load_choice(const ScatterStep& step, int i) const {
    const Routing& routing = call_.routing;
    const int top_k = routing.top_k;
    const auto [source, j] = divide(i, step.tile.tokens * top_k);
    int32_t* row = routing.row_of + routing.choice(source, 0) + step.choice(j, top_k);
    if (channel_.route(source).is_excluded()) return {source, kNoKey, row};
    const uint32_t* keys = source == channel_.rank()
                               ? memory().keys + step.tile.first * top_k
                               : step.source(source).words() + step.array_at(0, top_k);
    return {source, keys[j], row};
  }
};

// Makes a small plan alone. With no dispatch to travel with, its tiles are only headers.
JAX_EP_DEVICE void run_small_plan(const Comm& comm, int index, const PlanCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  Channel channel(comm, index, call.fingerprint);
  SmallPlan plan(channel, tokens, call);
  const bool is_claimed = claim_channel(channel, false);
  plan.count();
  const auto scatter = [&] {
    return scatter_tiles(
        channel, tokens, call.tiling, [&](const ScatterStep& step) { plan.stage(step); },
        [&](const ScatterStep& step) { plan.assign(step); });
  };
  const bool ok = Block::all(is_claimed) && end_call(channel, plan.check_mesh() && scatter());
  if (ok) plan.publish();
  plan.close(ok);
}

}  // namespace jax_ep
