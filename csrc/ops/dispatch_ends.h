// How both kinds of dispatch begin and end, and what fills the rows that hold no token.
#pragma once

#include "csrc/ops/leaves.h"
#include "csrc/ops/small_plan_groups.h"

namespace jax_ep {

JAX_EP_DEVICE void zero_rows(const DispatchCall& call, int64_t first, int64_t rows) {
  JAX_EP_NO_UNROLL
  for (int j = 0; j < call.leaves; ++j) {
    const Leaf& leaf = call.leaf[j];
    Block::fill(leaf.rows + first * leaf.row_bytes, rows * leaf.row_bytes, leaf.zero);
  }
}

// Zeroes the padding and the tails. The work is shared among `blocks` blocks.
JAX_EP_DEVICE void zero_gaps(const DispatchCall& call, const Gap* gaps, int block, int blocks) {
  if (!call.has_rows()) return;
  const int groups = call.routing.local_experts;
  const int tails = !call.zero_tail ? 0 : call.routing.batched ? groups : 1;
  bool is_unpadded = true;
  block_for(groups, [&](int l) { is_unpadded &= gaps[l].padding >= gaps[l].tail; });
  is_unpadded = Block::all(is_unpadded);
  // Each group's padding is one item of work. The tails are cut into enough items to occupy all
  // blocks.
  const int parts = tails == 0 ? 1 : ceil_div(blocks, tails);
  JAX_EP_NO_UNROLL
  for (int item = (is_unpadded ? groups : 0) + block; item < groups + tails * parts;
       item += blocks) {
    const bool is_tail = item >= groups;
    const Gap gap = gaps[is_tail ? groups - 1 - (item - groups) / parts : item];
    int64_t begin = max(is_tail ? gap.tail : gap.padding, 0);
    int64_t rows = min(is_tail ? gap.end : gap.tail, call.routing.capacity) - begin;
    if (rows <= 0) continue;
    if (is_tail) {
      const int64_t part = (item - groups) % parts, each = ceil_div(static_cast<int>(rows), parts);
      begin += part * each;
      rows = min(each, rows - part * each);
    }
    if (rows > 0) zero_rows(call, begin, rows);
  }
}

// Zeroes the rows of excluded ranks' tokens. A plan from before the exclusion still has such rows,
// and nothing else writes them.
JAX_EP_DEVICE void zero_excluded(const Channel& channel, const ChannelTokens& tokens,
                                 const DispatchCall& call) {
  const Routing& routing = call.routing;
  JAX_EP_NO_UNROLL
  for (int source = 0; call.has_rows() && source < channel.layout().ranks; ++source) {
    if (!channel.route(source).is_excluded()) continue;
    JAX_EP_NO_UNROLL
    for (int i = 0; i < tokens.size * routing.top_k; ++i) {
      const int row = routing.row_of[routing.choice(source, 0) + tokens.choice(i, routing.top_k)];
      if (routing.is_row(row)) zero_rows(call, row, 1);
    }
  }
}

JAX_EP_DEVICE void fill_with_nan(const DispatchCall& call) {
  const Routing& routing = call.routing;
  JAX_EP_NO_UNROLL
  for (int j = 0; call.has_rows() && j < call.leaves; ++j) {
    Block::fill(call.leaf[j].rows, routing.capacity * call.leaf[j].row_bytes,
                call.leaf[j].nan_bits);
  }
  if (call.wants_weight_grads)
    Block::fill(call.weight_grads, sizeof(float) * routing.tokens * routing.top_k, kNanBits);
}

// Writes all that a dispatch owes besides its tokens' rows. `ok` is false if it had a fault. `plan`
// is used only if the call `plans`, in which case `small` describes it.
JAX_EP_DEVICE void close_dispatch(const Channel& channel, const ChannelTokens& tokens,
                                  const DispatchCall& call, const PlanCall& small,
                                  SmallPlanGroups& plan, bool plans, bool ok) {
  if (plans) plan.close(ok);
  if (__builtin_expect(!ok, false)) return fill_with_nan(call);
  if (__builtin_expect(!plans && channel.topology().excluded > 0, false)) {
    zero_excluded(channel, tokens, call);
  }
  if (plans && small.align == 1 && !call.zero_tail) return;  // There is nothing to zero.
  zero_gaps(call, plans ? plan.gaps() : call.routing.gaps, channel.index(), call.channels);
}

// Runs a dispatch whose channel has been claimed, unless some thread's `is_claimed` is false.
// `move()` moves the tokens, and returns false on a fault.
template <class Move>
JAX_EP_DEVICE void run_claimed_dispatch(const Channel& channel, const ChannelTokens& tokens,
                                        const DispatchCall& call, const PlanCall& small,
                                        SmallPlanGroups& plan, bool plans, bool is_claimed,
                                        Move move) {
  const bool has_begun = Block::all(is_claimed);
  // A block with no token and no plan to make only helps to zero the gaps.
  const bool takes_part = plans || tokens.size > 0;
  const bool ok = has_begun && (!takes_part || move());
  close_dispatch(channel, tokens, call, small, plan, plans, ok);
  if (!has_begun) return;
  if (!takes_part) return end_launch(channel);
  end_call(channel, ok);  // This comes last, because it waits for all warps.
}

}  // namespace jax_ep
