// What a dispatch writes to the rows that hold no token, and to all rows if it fails.
#pragma once

#include "csrc/ops/leaves.h"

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

}  // namespace jax_ep
