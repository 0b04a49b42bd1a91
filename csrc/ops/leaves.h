// The arrays of a dispatch: where each lies in a tile, and what fills the rows that hold no token.
#pragma once

#include "csrc/ops/small_plan_groups.h"

namespace jax_ep {

// One row that a dispatch makes from a token.
struct RowEntry {
  int32_t row;
  float weight;
};

// A token of any rank, with the rows that it has on this one.
struct TokenRows {
  const std::byte* staged;  // It is null if the token is read from this rank's own arrays.
  int i;                    // Its index in the tile.
  const RowEntry* rows;
  int size;
};

// The part of one leaf that lies in a tile. It may be empty.
struct Span {
  int at;        // Its offset in a staged token.
  int64_t from;  // Its offset in the leaf's row.
  int bytes;
};

// Returns the part of leaf `index` that lies in `tile`. If the call quantizes, the span is measured
// in its FP8 output. Otherwise it is measured in the tokens as they were given, before any cast.
JAX_EP_DEVICE Span span_of(const DispatchCall& call, const Tile& tile, int index) {
  if (call.quantize && index == 1) {
    const int64_t from = tile.column == 0 ? 0 : tile.column / call.fp8.block * sizeof(float);
    return {Fp8::scales_at(tile.width), from, call.fp8.scales_bytes(tile.width)};
  }
  const Leaf& leaf = call.leaf[index];
  const int size = call.quantize ? 1 : size_of(call.element);
  const int64_t first = tile.column * size, begin = max(leaf.at, first);
  const int64_t end = min(leaf.at + leaf.row_bytes, first + tile.width * size);
  if (end <= begin) return {};
  return {static_cast<int>(begin - first), begin - leaf.at, static_cast<int>(end - begin)};
}

JAX_EP_DEVICE const std::byte* own_span(const Leaf& leaf, const Span& span, int token) {
  return leaf.x + token * leaf.row_bytes + span.from;
}

// Returns the tile's columns of this rank's token `i`, in a call with arithmetic.
JAX_EP_DEVICE const std::byte* own_token(const DispatchCall& call, const Step& step, int i) {
  return call.leaf[0].x + (step.token(i) * call.width + step.tile.column) * size_of(call.element);
}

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
                                  const SmallPlanGroups& plan, bool plans, bool ok) {
  if (plans) plan.close(ok);
  if (__builtin_expect(!ok, false)) return fill_with_nan(call);
  if (__builtin_expect(!plans && channel.topology().excluded > 0, false)) {
    zero_excluded(channel, tokens, call);
  }
  if (plans && small.align == 1 && !call.zero_tail) return;  // There is nothing to zero.
  zero_gaps(call, plans ? plan.gaps() : call.routing.gaps, channel.index(),
            plans ? small.channels : channel.layout().channels);
}

}  // namespace jax_ep
