// A small plan, which is made in the same launch as its dispatch.
//
// The blocks of one rank cannot wait for each other, so each makes the part of the plan that its
// own channel needs. It counts all the rank's choices as one piece. The counts and the keys of its
// own tokens travel in the tiles' headers, as do any router weights. Every channel then sizes the
// same groups, and assigns rows to its own tokens of every rank. Channels that have slices of the
// same token write the same values to the same places.
#pragma once

#include "csrc/ops/expert_offsets.h"

namespace jax_ep {

class SmallPlan {
 public:
  JAX_EP_DEVICE SmallPlan(const Channel& channel, const ChannelTokens& tokens, const PlanCall& call)
      : channel_(channel), tokens_(tokens), call_(call) {}

  // Counts the choices. It uses neither the channel's state nor a buffer, so it can run while the
  // channel is being claimed.
  JAX_EP_DEVICE void count() {
    position_ = *call_.position;
    expected_position_ = channel_.control().position;
    Block::histogram(
        call_.routing.tokens * call_.routing.top_k, 2 * count_words(call_),
        [&](int choice) { return bin_of(call_.ids[choice], call_.experts); },
        [&](int bin, int count) { memory().own_counts[bin] = count; }, choices(),
        [&](int i) { return choice(i); },
        [&](int i, int bin, int index) { keys()[i] = make_key(call_, choice(i), bin, index); });
  }

  // Comes before the first step, once the call has begun. Returns false on a fault.
  JAX_EP_DEVICE bool begin() {
    has_begun_ = position_ == expected_position_;
    if (__builtin_expect(!has_begun_, false)) refuse_mesh(channel_, call_);
    return has_begun_;
  }

  // Writes the plan's part of a tile's headers. A section that is pushed has only one reader, and
  // gets only the counts for that rank's experts.
  JAX_EP_DEVICE void stage(const ScatterStep& step) const {
    const int top_k = call_.routing.top_k, words = step.header.words;
    const int local = call_.routing.local_experts;
    const int sent = step.pushed_bytes ? min(local / 2 + 1, words) : words;
    const uint16_t* counts = memory().own_counts;
    step.write_headers(sent + step.tile.tokens * top_k, [&](uint32_t* header, int target, int i) {
      if (i >= sent) {
        header[words + i - sent] = keys()[step.tile.first * top_k + i - sent];
        return;
      }
      if (step.pushed_bytes) {
        i += min(channel_.topology().neighbour(target) * local / 2, words - sent);
      }
      header[i] = counts[2 * i] | uint32_t{counts[2 * i + 1]} << 16;
    });
    if (call_.routing.weight_of) step.write_array(1, top_k, call_.weights);
  }

  // Makes the tile's part of `row_of`, once the step has arrived.
  JAX_EP_DEVICE void assign(const ScatterStep& step) const {
    const Routing& routing = call_.routing;
    const int size = channel_.layout().ranks * step.tile.tokens * routing.top_k;
    // The last threads load the first keys while the first threads load the counts.
    int i = Block::size() - 1 - Block::thread();
    Choice next = i < size ? load_choice(step, i) : Choice{};
    if (step.number == 0) size_groups(step);
    JAX_EP_NO_UNROLL
    while (i < size) {
      *next.row = groups().row_of(channel_.rank(), next.source, 0, next.key);
      if ((i += Block::size()) < size) next = load_choice(step, i);
    }
    if (routing.weight_of) step.gather_array(1, routing, call_.weights, routing.weight_of);
    Block::sync();
  }

  // Writes the plan's other arrays. The dispatch does not need them, so this runs after it.
  JAX_EP_DEVICE void close(bool ok) const {
    if (__builtin_expect(!ok, false)) clear();
    const ExpertOffsets made = groups();
    // Channel 0 has the most to do here, so it is the last to get rows to label.
    made.label_rows((call_.channels - 1 - channel_.index()) * Block::size() + Block::thread(),
                    call_.channels * Block::size());
    const bool publishes = channel_.index() == 0;
    if (publishes) {
      const auto own = [&](int row, int) { return ok ? memory().own_counts[row] : 0; };
      made.publish(channel_.control().stats, memory().needed, own(call_.experts, 0),
                   count_excluded(channel_, call_, 1, own));
    }
    if (Block::thread() != 0 || (ok && !publishes)) return;
    // A fault on any channel fails the plan, and channel 0 must not overwrite that mark unnoticed.
    // This fence pairs with the same fence in a channel that has failed: either channel 0 sees that
    // fault, or that channel's mark comes after channel 0's totals.
    Atomics::fence_device();
    if (!ok || has_fault(channel_.control())) mark_failed(call_);
  }

  // Returns this block's own copy of the gaps, because channel 0 may still be writing the plan's.
  JAX_EP_DEVICE static Gap* gaps() { return memory().gaps; }

 private:
  struct Memory {
    int32_t needed;
    int32_t totals[kSmallExperts + kMaxRanks], counts[kSmallExperts];
    Gap gaps[kSmallExperts];
    uint16_t own_counts[kSmallExperts + 2];
    uint32_t keys[kPiece];
  };

  JAX_EP_DEVICE static Memory& memory() { return Block::template operation_memory<Memory>(); }
  // Returns the keys of the channel's choices.
  JAX_EP_DEVICE static uint32_t* keys() { return memory().keys; }
  JAX_EP_DEVICE ExpertOffsets groups() const {
    return {call_, channel_.layout().ranks, 1, memory().totals, memory().counts, gaps()};
  }

  // One choice of any rank, with its place in `row_of`.
  struct Choice {
    int source;
    uint32_t key;
    int32_t* row;
  };

  // Loads choice `i` of the tile, counted over all ranks.
  JAX_EP_DEVICE Choice load_choice(const ScatterStep& step, int i) const {
    const Routing& routing = call_.routing;
    const int top_k = routing.top_k;
    const auto [source, j] = divide(i, step.tile.tokens * top_k);
    const uint32_t* key = source == channel_.rank()
                              ? keys() + step.tile.first * top_k
                              : step.source(source).words() + step.array_at(0, top_k);
    return {source, channel_.route(source).is_excluded() ? kNoKey : key[j],
            routing.row_of + routing.choice(source, 0) + step.choice(j, top_k)};
  }

  JAX_EP_DEVICE void size_groups(const ScatterStep& step) const {
    const int needed = groups().size<1>(channel_.rank(), [&](int source, int expert, int) -> int {
      const uint16_t* counts = source == channel_.rank()
                                   ? memory().own_counts
                                   : reinterpret_cast<const uint16_t*>(step.source(source).base);
      return channel_.route(source).is_excluded() ? 0 : counts[expert];
    });
    if (Block::thread() == 0) memory().needed = needed;
  }

  // Empties this channel's part of the plan, after a fault.
  JAX_EP_DEVICE void clear() const {
    const Routing& routing = call_.routing;
    block_for(choices(), [&](int i) {
      // Another slice of the token may still push by `rank_of`, to a peer that will not fail. If
      // this block has not begun, it has not signalled either, and every peer will.
      if (!has_begun_) routing.rank_of[choice(i)] = -1;
      JAX_EP_NO_UNROLL
      for (int source = 0; source < channel_.layout().ranks; ++source) {
        routing.row_of[routing.choice(source, 0) + choice(i)] = -1;
      }
    });
    block_for(sizeof(Memory) / sizeof(int32_t),
              [&](int i) { reinterpret_cast<int32_t*>(&memory())[i] = 0; });
    Block::sync();
    groups().pad_evenly();
  }

  // These give the number of the channel's choices, and the index of each in a [T, K] array.
  JAX_EP_DEVICE int choices() const { return tokens_.size * call_.routing.top_k; }
  JAX_EP_DEVICE int choice(int i) const { return tokens_.choice(i, call_.routing.top_k); }

  const Channel& channel_;
  const ChannelTokens& tokens_;
  const PlanCall& call_;
  int32_t position_ = 0, expected_position_ = 0;  // In the mesh.
  bool has_begun_ = false;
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
  plan.close(Block::all(is_claimed) && end_call(channel, plan.begin() && scatter()));
}

}  // namespace jax_ep
