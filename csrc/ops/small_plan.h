// A small plan, which is made in the same launch as its dispatch.
//
// The blocks of one rank cannot wait for each other, so each makes the part of the plan that its
// own channel needs. It counts all the rank's choices as one piece, and publishes the counts with
// the keys of its own tokens. Those travel with step 0, as weights do. Every channel then sizes the
// same groups, and assigns rows to its own tokens of every rank.
#pragma once

#include "csrc/ops/expert_offsets.h"

namespace jax_ep {

class SmallPlan {
 public:
  JAX_EP_DEVICE SmallPlan(const Channel& channel, const ChannelTokens& tokens, const PlanCall& call)
      : channel_(channel),
        tokens_(tokens),
        call_(call),
        is_misplaced_(is_wanted() && *call.position != channel.control().position) {
    if (is_wanted())
      Block::prefetch(call.ids, sizeof(int32_t) * call.routing.tokens * call.routing.top_k);
  }

  JAX_EP_DEVICE bool is_wanted() const { return call_.channels > 0; }

  // Counts and publishes the choices, before step 0 is sent. Returns false on a fault.
  JAX_EP_DEVICE bool open() const {
    if (is_misplaced_) {
      refuse_mesh(channel_, call_);
      return false;
    }
    const int top_k = call_.routing.top_k;
    const PlanArea own = area(channel_.own(), 0);
    Block::histogram(
        call_.routing.tokens * top_k, call_.experts + 1,
        [&](int choice) { return bin_of(call_.ids[choice], call_.experts); },
        [&](int bin, int count) { own.counts[bin] = count; }, choices(),
        [&](int i) { return choice(i); },
        [&](int i, int bin, int index) { own.keys[i] = make_key(call_, choice(i), bin, index); });
    put_plan(channel_, call_.experts + 1, [&](int source) { return area(channel_.own(), source); });
    return true;
  }

  // Makes this channel's part of `row_of`, once step 0 has arrived.
  JAX_EP_DEVICE void assign() const {
    const int rank = channel_.rank(), each = choices();
    const ExpertOffsets made = groups();
    const auto key = [&](int i) {
      const Route route = channel_.route(i / each);
      return route.is_excluded() ? kNoKey : area(route.buffer, route.source_index).keys[i % each];
    };
    const int size = channel_.layout().ranks * each;
    // Load the first key before the counts, so that their latencies overlap.
    const uint32_t first = Block::thread() < size ? key(Block::thread()) : kNoKey;
    const int needed = made.size<1>(rank, [&](int source, int expert, int) -> int {
      const Route route = channel_.route(source);
      return route.is_excluded() ? 0 : area(route.buffer, route.source_index).counts[expert];
    });
    if (Block::thread() == 0) memory().needed = needed;
    block_for(size, [&](int i) {
      const int source = i / each;
      call_.routing.row_of[call_.routing.choice(source, 0) + choice(i % each)] =
          made.row_of(rank, source, 0, i == Block::thread() ? first : key(i));
    });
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
      const auto own = [&](int row, int) { return ok ? area(channel_.own(), 0).counts[row] : 0; };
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
  };

  JAX_EP_DEVICE static Memory& memory() { return Block::template shared<Memory>(); }
  JAX_EP_DEVICE ExpertOffsets groups() const {
    return {call_, channel_.layout().ranks, 1, memory().totals, memory().counts, gaps()};
  }

  // Empties this channel's part of the plan, after a fault.
  JAX_EP_DEVICE void clear() const {
    const Routing& routing = call_.routing;
    block_for(choices(), [&](int i) {
      routing.rank_of[choice(i)] = -1;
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

  JAX_EP_DEVICE PlanArea area(std::byte* buffer, int source) const {
    return {channel_.layout().small_plan(buffer, channel_.index(), channel_.parity(), source),
            choices()};
  }

  const Channel& channel_;
  const ChannelTokens& tokens_;
  const PlanCall& call_;
  const bool is_misplaced_;
};

// Makes a small plan alone. With no dispatch to travel with, it needs a scatter step of its own.
JAX_EP_DEVICE void run_small_plan(const Comm& comm, int index, const PlanCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens);
  const Channel channel(comm, index, call.fingerprint);
  const SmallPlan plan(channel, tokens, call);
  bool ok = begin_call(channel, false) && plan.open();
  if (ok) {
    put_handshake(channel);
    ok = forward_to_node(channel, 0, kind_bit(kPlan)) && wait_for_node(channel, 0);
  }
  if (ok) plan.assign();
  plan.close(ok);
  if (ok) end_call(channel, 1);
}

}  // namespace jax_ep
