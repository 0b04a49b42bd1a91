// A combine of very few tokens in one node. Read it from `run_direct_combine`, at the end.
//
// The usual combine needs the router weights where the rows are, and sending them there first would
// double the time of such a call. So here each rank pushes its rows as they are, and the owner
// weights and adds them. It sums each rank's rows apart and rounds that sum as it would have
// travelled, so the result has the same bits as that of the usual combine.
//
// The call is one step. A slot has a byte for each rank and choice, which says whether that rank
// has pushed the choice's row, and then room for each choice's row.
//
// The backend's RowOps moves the rows. Its `push_rows(call, step, lists)` makes the copies, and its
// `add_terms(call, step, lists)` writes `y`.
#pragma once

#include "csrc/ops/combine.h"

namespace jax_ep {

struct RowCopy {
  const std::byte* from;
  std::byte* to;
};

// One choice of one of this rank's tokens. A token's terms are sorted in the order of addition.
struct Term {
  const std::byte* row;    // It is null if no rank can have one.
  const uint8_t* arrived;  // Whether the row was pushed. It is null for this rank's own rows.
  float weight;
  bool is_last_of_its_rank;
};

struct DirectLists {
  int copies;
  RowCopy copy[kDirectChoices];
  Term terms[kMaxTopK];
};

class DirectCombine {
 public:
  JAX_EP_DEVICE DirectCombine(const CombineCall& call, const Step& step)
      : call_(call),
        routing_(call.routing),
        step_(step),
        channel_(step.channel),
        choices_(step.tile.tokens * routing_.top_k) {}

  JAX_EP_DEVICE static DirectLists& lists() {
    return Block::template operation_memory<DirectLists>();
  }

  // Lists this rank's rows of its neighbours' tokens, and tells them which those are.
  JAX_EP_DEVICE void list_copies() const {
    const Topology& topology = channel_.topology();
    block_for((topology.node_size - 1) * choices_, [&](int index) {
      const auto [neighbour, i] = divide(index, choices_);
      const int owner = topology.neighbour(1 + neighbour);
      const std::byte* row = row_of(owner, i);
      std::byte* slot = step_.slot(channel_.route(owner).buffer);
      *arrived(slot, topology.local, i) = row != nullptr;
      if (!row) return;
      lists().copy[Atomics::increment(&lists().copies) - 1] = {row, inbox(slot, i)};
      count_peer_bytes(channel_, owner, step_.tile.bytes);
    });
  }

  // Sorts each token's choices: first this rank's, and then those of the other ranks in turn.
  JAX_EP_DEVICE void list_terms() const {
    const int top_k = routing_.top_k;
    std::byte* slot = step_.slot(channel_.own());
    block_for_reversed(choices_, [&](int i) {
      const int k = divide(i, top_k).remainder, choice = step_.choice(i, top_k);
      Term term{row_of(channel_.rank(), i), nullptr, call_.weighted ? call_.weights[choice] : 1};
      const int32_t* ranks = routing_.rank_of + choice - k;
      const int turn = turn_of(ranks[k]);
      int before = 0;
      term.is_last_of_its_rank = true;
      JAX_EP_NO_UNROLL
      for (int other = 0; other < top_k; ++other) {
        const int theirs = turn_of(ranks[other]);
        before += theirs < turn || (theirs == turn && other < k);
        term.is_last_of_its_rank &= theirs != turn || other <= k;
      }
      if (turn >= 0) {
        term.row = inbox(slot, i);
        term.arrived = arrived(slot, turn, i);
      }
      lists().terms[i - k + before] = term;
    });
  }

 private:
  // Returns the index in the node of a rank that may push a row, or else -1.
  JAX_EP_DEVICE int turn_of(int rank) const {
    if (rank < 0 || rank >= channel_.layout().ranks) return -1;
    const Route route = channel_.route(rank);
    return route.via == channel_.rank() ? -1 : route.local;
  }

  // Returns this rank's row for the channel's choice `i` of `owner`, or null.
  JAX_EP_DEVICE const std::byte* row_of(int owner, int i) const {
    const int32_t row =
        routing_.row_of[routing_.choice(owner, 0) + step_.choice(i, routing_.top_k)];
    if (!routing_.is_row(row)) return nullptr;
    return call_.rows + (row * call_.width + step_.tile.column) * size_of(call_.element);
  }

  JAX_EP_DEVICE uint8_t* arrived(std::byte* slot, int local, int i) const {
    return reinterpret_cast<uint8_t*>(slot) + local * choices_ + i;
  }
  JAX_EP_DEVICE std::byte* inbox(std::byte* slot, int i) const {
    const int first = (channel_.layout().ranks * choices_ + kRowAlignment - 1) & -kRowAlignment;
    return slot + first + i * step_.tile.bytes;
  }

  const CombineCall& call_;
  const Routing& routing_;
  const Step& step_;
  const Channel& channel_;
  const int choices_;
};

template <class RowOps>
JAX_EP_DEVICE void run_direct_combine(const Comm& comm, int index, const CombineCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens, call.tiling.slices);
  if (tokens.size == 0) return;
  const Routing& routing = call.routing;
  Channel channel(comm, index, call.fingerprint);
  DirectLists& lists = DirectCombine::lists();
  if (Block::thread() == 0) lists.copies = 0;
  const bool ok = run_call(channel, &routing, [&] {
    const Step step{channel, tokens, call.tiling.tile(tokens, 0), 0, 0};
    const DirectCombine direct(call, step);
    direct.list_copies();
    Block::sync();
    RowOps::push_rows(call, step, lists);
    signal_node(channel, 0);
    direct.list_terms();  // The last warps do this while the first one signals.
    if (!wait_for_node(channel, 0)) return false;
    RowOps::add_terms(call, step, lists);
    channel.advance(1, 0);
    return true;
  });
  close_combine(channel, tokens, call, ok);
}

}  // namespace jax_ep
