// Counts a rank's choices for a plan across nodes, and so gives each its index within its expert.
//
// The blocks of the dispatch count a small plan themselves. A large one takes two launches before
// it, which touch no buffer: one counts the pieces, and one adds them up.
#pragma once

#include "csrc/ops/expert_offsets.h"

namespace jax_ep {

// These arrays lie in the plan's scratch. The bins are those of `bin_of`.
struct Counts {
  int pieces;
  int32_t* totals;   // [E + 1]: the choices in each bin.
  int32_t* before;   // [E + 1, pieces]: those in the earlier pieces. A small plan has none.
  int32_t* indices;  // [T * K]: each choice's index within its bin and its piece.

  JAX_EP_DEVICE explicit Counts(const PlanCall& call)
      : pieces(count_pieces(call.routing.tokens, call.routing.top_k)),
        totals(call.scratch),
        before(totals + call.experts + 1),
        indices(before + (call.experts + 1) * pieces) {}

  JAX_EP_DEVICE int index_of(int choice, int bin) const {
    return indices[choice] + (pieces > 1 ? before[bin * pieces + choice / kPiece] : 0);
  }
};

// Runs the first launch of a large plan, as block `block` of `blocks`.
JAX_EP_DEVICE void count_each_piece(const PlanCall& call, int block, int blocks) {
  const Counts counts(call);
  for (int piece = block; piece < counts.pieces; piece += blocks) {
    count_piece(
        call, piece,
        [&](int bin, int count) { counts.before[bin * counts.pieces + piece] = count; },
        [&](int choice, int, int index) { counts.indices[choice] = index; });
  }
}

// Runs the second launch, as thread `thread` of `threads`.
JAX_EP_DEVICE void add_up_pieces(const PlanCall& call, int thread, int threads) {
  const Counts counts(call);
  for (int bin = thread; bin <= call.experts; bin += threads) {
    int32_t* before = counts.before + bin * counts.pieces;
    int total = 0;
    map_in_runs<8>(
        counts.pieces, 0, 1, [&](int piece) { return before[piece]; },
        [&](int, int count) { return (total += count) - count; },
        [&](int piece, int sum) { before[piece] = sum; });
    counts.totals[bin] = total;
  }
}

}  // namespace jax_ep
