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
      : channel_(channel),
        tokens_(tokens),
        call_(call),
        is_misplaced_(call.channels > 0 && *call.position != channel.control().position) {
    if (call.channels == 0) return;
    Block::prefetch(call.ids, sizeof(int32_t) * call.routing.tokens * call.routing.top_k);
  }

  // Counts the choices, before the first step. Returns false on a fault.
  JAX_EP_DEVICE bool count() {
    if (is_misplaced_) {
      refuse_mesh(channel_, call_);
      return false;
    }
    Block::histogram(
        call_.routing.tokens * call_.routing.top_k, 2 * count_words(call_),
        [&](int choice) { return bin_of(call_.ids[choice], call_.experts); },
        [&](int bin, int count) { memory().own_counts[bin] = count; }, choices(),
        [&](int i) { return choice(i); },
        [&](int i, int bin, int index) { keys()[i] = make_key(call_, choice(i), bin, index); });
    return has_counted_ = true;
  }

  // Writes the plan's part of a tile's header.
  JAX_EP_DEVICE void stage(const ScatterStep& step) const {
    const int top_k = call_.routing.top_k, words = step.header.words;
    const uint16_t* counts = memory().own_counts;
    step.write_header(0, words + step.tile.tokens * top_k, [&](int i) -> uint32_t {
      if (i < words) return counts[2 * i] | uint32_t{counts[2 * i + 1]} << 16;
      return keys()[step.tile.first * top_k + i - words];
    });
    if (call_.routing.weight_of) step.write_array(1, top_k, call_.weights);
  }

  // Makes the tile's part of `row_of`, once the step has arrived.
  JAX_EP_DEVICE void assign(const ScatterStep& step) const {
    const Routing& routing = call_.routing;
    const int rank = channel_.rank(), top_k = routing.top_k, each = step.tile.tokens * top_k;
    const ExpertOffsets made = groups();
    const auto key = [&](int i) {
      const auto [source, j] = divide(i, each);
      if (source == rank) return keys()[step.tile.first * top_k + j];
      if (channel_.route(source).is_excluded()) return kNoKey;
      return step.source(source).words()[step.array_at(0, top_k) + j];
    };
    const int size = channel_.layout().ranks * each;
    // Load the first key before the counts, so that their latencies overlap.
    const uint32_t first = Block::thread() < size ? key(Block::thread()) : kNoKey;
    if (step.number == 0) size_groups(step);
    block_for(size, [&](int i) {
      const auto [source, j] = divide(i, each);
      routing.row_of[routing.choice(source, 0) + step.choice(j, top_k)] =
          made.row_of(rank, source, 0, i == Block::thread() ? first : key(i));
    });
    if (routing.weight_of) step.gather_array(1, routing, call_.weights, routing.weight_of);
    Block::sync();
  }

  // Writes the plan's other arrays. The dispatch does not need them, so this runs after it.
  JAX_EP_DEVICE void close(bool ok) const {
    if (__builtin_expect(!ok, false)) clear();
    const ExpertOffsets made = groups();
    made.label_rows(channel_.index() * Block::size() + Block::thread(),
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

  JAX_EP_DEVICE void size_groups(const ScatterStep& step) const {
    const int needed = groups().size<1>(channel_.rank(), [&](int source, int expert, int) -> int {
      if (source == channel_.rank()) return memory().own_counts[expert];
      if (channel_.route(source).is_excluded()) return 0;
      return step.source(source).words()[expert / 2] >> expert % 2 * 16 & 0xffff;
    });
    if (Block::thread() == 0) memory().needed = needed;
  }

  // Empties this channel's part of the plan, after a fault.
  JAX_EP_DEVICE void clear() const {
    const Routing& routing = call_.routing;
    block_for(choices(), [&](int i) {
      // Another slice of the token may still push by `rank_of`, to a peer that will not fail. If
      // this block has not counted, it has not signalled either, and every peer will.
      if (!has_counted_) routing.rank_of[choice(i)] = -1;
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
  const bool is_misplaced_;
  bool has_counted_ = false;
};

// Makes a small plan alone. With no dispatch to travel with, its tiles are only headers.
JAX_EP_DEVICE void run_small_plan(const Comm& comm, int index, const PlanCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  Channel channel(comm, index, call.fingerprint);
  SmallPlan plan(channel, tokens, call);
  plan.close(run_call(channel, nullptr, [&] {
    return plan.count() &&
           scatter_tiles(
               channel, tokens, call.tiling, [&](const ScatterStep& step) { plan.stage(step); },
               [&](const ScatterStep& step) { plan.assign(step); });
  }));
}

}  // namespace jax_ep
