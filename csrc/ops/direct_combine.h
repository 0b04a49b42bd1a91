// A combine of very few tokens in one node. Read it from `run_direct_combine`, at the end.
//
// The usual combine needs the router weights where the rows are, and sending them there first would
// double the time of such a call. So here the rows travel as they are, and the owner weights and
// adds them.
//
// The call is one step. A slot has a mark for each rank and choice, which says whether that rank
// has pushed the choice's row. Then it has room for the rows. Very few rows travel with flags
// instead of a signal.
//
// The backend's RowOps moves the rows. Its `copy_rows(call, step, lists)` makes the copies, and its
// `add_terms(call, step, lists)` writes `y`.
#pragma once

#include "csrc/ops/combine.h"
#include "csrc/ops/direct_terms.h"
#include "csrc/protocol/flagged.h"

namespace jax_ep {

struct DirectLists {
  int copies;
  Outgoing copy[kDirectChoices];
  Term terms[kDirectOwnChoices];  // Each token's are in the order of addition.
};

template <bool kIsFlagged>
class DirectCombine {
 public:
  // One of the channel's choices of any rank, and this rank's row for it, or null.
  struct Choice {
    int owner, i;
    const std::byte* row;
  };

  // This uses neither the channel's state nor a buffer, and nor does `load_choice`.
  JAX_EP_DEVICE DirectCombine(const Channel& channel, const ChannelTokens& tokens,
                              const CombineCall& call)
      : call_(call),
        routing_(call.routing),
        channel_(channel),
        tokens_(tokens),
        tile_(call.tiling.direct_tile(tokens)),
        choices_(tokens.size * routing_.top_k) {}

  JAX_EP_DEVICE static DirectLists& lists() {
    return Block::template operation_memory<DirectLists>();
  }

  // Loads the channel's choice `n`, counted over all ranks, if there are so many.
  JAX_EP_DEVICE Choice load_choice(int n) const {
    const auto [owner, i] = divide_small(n, choices_);
    return {owner, i, owner < channel_.layout().ranks ? row_of(owner, i) : nullptr};
  }

  // `first` is what `load_choice` gave for this thread's index. Returns false on a fault.
  template <class RowOps>
  JAX_EP_DEVICE bool run(Choice first) const {
    const Step step{channel_, tokens_, tile_, 0};
    if (kIsFlagged) FlaggedStep(step).announce();
    list_copies(step, first);
    Block::sync();
    if (kIsFlagged) {
      FlaggedStep(step).send_rows(lists().copies, tile_.bytes,
                                  [](int i) { return lists().copy[i]; });
    } else {
      RowOps::copy_rows(call_, step, lists());
      signal_node(channel_, 0);
    }
    list_terms(step);  // The last warps do this while the first ones send or signal.
    // Either wait ends with a barrier, after which every thread may read the terms.
    if (!(kIsFlagged ? receive(step) : wait_for_node(channel_, 0))) return false;
    RowOps::add_terms(call_, step, lists());
    return true;
  }

 private:
  // Lists this rank's rows of its neighbours' tokens, and tells them which those are.
  JAX_EP_DEVICE void list_copies(const Step& step, Choice next) const {
    JAX_EP_NO_UNROLL
    for (int n = Block::thread(); next.owner < channel_.layout().ranks;) {
      if (const Route route = channel_.route(next.owner); route.via != channel_.rank()) {
        const int at = mark_at(channel_.topology().local, next.i);
        if (kIsFlagged) {
          FlaggedStep(step).send(route.via, at, next.row != nullptr);
        } else {
          *reinterpret_cast<uint32_t*>(step.slot(route.buffer) + at) = next.row != nullptr;
        }
        if (next.row) {
          lists().copy[Atomics::increment(&lists().copies) - 1] = {next.row, route.via,
                                                                   row_at(next.i)};
          count_peer_bytes(channel_, route.via, tile_.bytes);
        }
      }
      if ((n += Block::size()) >= channel_.layout().ranks * choices_) return;
      next = load_choice(n);
    }
  }

  JAX_EP_DEVICE void list_terms(const Step& step) const {
    const int top_k = routing_.top_k;
    std::byte* slot = step.slot(channel_.own());
    block_for_reversed(choices_, [&](int i) {
      const int k = divide_small(i, top_k).remainder, choice = tokens_.choice(i, top_k);
      Term term{row_of(channel_.rank(), i), nullptr, call_.weighted ? call_.weights[choice] : 1};
      const int32_t* ranks = routing_.rank_of + choice - k;
      const int place = place_term(channel_, ranks, top_k, k, term);
      if (term.rank_sum_travels) {
        term.row = slot + row_at(i);
        term.mark = reinterpret_cast<uint32_t*>(slot + mark_at(channel_.route(ranks[k]).local, i));
      }
      lists().terms[i - k + place] = term;
    });
  }

  // Receives the flagged row of each choice, and each neighbour's marks. Returns false on a fault.
  JAX_EP_DEVICE bool receive(const Step& step) const {
    const Topology& topology = channel_.topology();
    return FlaggedStep(step).receive(choices_ + topology.node_size - 1, [&](int i) {
      if (i >= choices_) {
        const int peer = topology.neighbour(i - choices_ + 1);
        return Incoming{peer, mark_at(channel_.route(peer).local, 0), 4 * choices_, -1};
      }
      const int peer = routing_.rank_of[tokens_.choice(i, routing_.top_k)];
      if (place_of_rank(channel_, peer) == 0) return Incoming{};
      return Incoming{peer, row_at(i), tile_.bytes, mark_at(channel_.route(peer).local, i)};
    });
  }

  // Returns this rank's row for the channel's choice `i` of `owner`, or null.
  JAX_EP_DEVICE const std::byte* row_of(int owner, int i) const {
    const int32_t row =
        routing_.row_of[routing_.choice(owner, 0) + tokens_.choice(i, routing_.top_k)];
    if (!routing_.is_row(row)) return nullptr;
    return call_.rows + (row * call_.width + tile_.column) * size_of(call_.element);
  }

  // These are offsets in a slot.
  JAX_EP_DEVICE int mark_at(int local, int i) const {
    return local * direct_marks_bytes(choices_) + 4 * i;
  }
  JAX_EP_DEVICE int row_at(int i) const {
    return align_rows(mark_at(channel_.layout().extent.node_size, 0)) + i * tile_.bytes;
  }

  const CombineCall& call_;
  const Routing& routing_;
  const Channel& channel_;
  const ChannelTokens& tokens_;
  const Tile tile_;
  const int choices_;
};

template <class RowOps, bool kIsFlagged>
JAX_EP_DEVICE void run_direct_combine(const Comm& comm, int index, const CombineCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens, call.tiling.slices);
  if (tokens.size == 0) return;
  Channel channel(comm, index, call.fingerprint, call.routing.serial);
  const bool is_claimed = claim_channel(channel, &call.routing);
  const DirectCombine<kIsFlagged> direct(channel, tokens, call);
  const auto first = direct.load_choice(Block::thread());
  const InvalidIds invalid(call, tokens, 0, tokens.size);
  if (Block::thread() == 0) direct.lists().copies = 0;
  const auto body = [&] {
    if (!direct.template run<RowOps>(first)) return false;
    channel.advance(1);
    return true;
  };
  const bool ok = Block::all(is_claimed) && end_call(channel, body());
  const Tile tile = call.tiling.direct_tile(tokens);
  invalid.fill_with_nan(tile.column, tile.width);
  close_combine(channel, tokens, call, ok);
}

}  // namespace jax_ep
