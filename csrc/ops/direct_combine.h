// A combine of very few tokens. Read it from `run_direct_combine`, at the end.
//
// The usual combine needs the router weights where the rows are, and sending them there first would
// double the time of such a call. So here the rows travel as they are, and the owner weights and
// adds them. Each rank pushes its rows to the owner, or to the owner's forwarder in this node,
// which sends them on in one message.
//
// The call is one step. A slot has a mark for each source, rank of the node and choice, which says
// whether that rank has pushed the choice's row. Then it has room for each source's rows.
//
// The backend's RowOps moves the rows. Its `copy_rows(call, step, lists)` makes the copies, and its
// `add_terms(call, step, lists)` writes `y`.
#pragma once

#include "csrc/ops/combine.h"
#include "csrc/ops/direct_terms.h"

namespace jax_ep {

struct RowCopy {
  const std::byte* from;
  std::byte* to;
};

struct DirectLists {
  int copies;
  RowCopy copy[kDirectChoices];
  Term terms[kDirectOwnChoices];  // Each token's are in the order of addition.
};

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
    const Step step{channel_, tokens_, tile_, 0, 0};
    list_copies(step, first);
    Block::sync();
    RowOps::copy_rows(call_, step, lists());
    signal_node(channel_, 0);
    list_terms(step);  // The last warps do this while the first one signals.
    if (channel_.spans_nodes()) {
      // The barriers in the signal and in the wait separate these resets from the lists' uses.
      if (Block::thread() == Block::size() / 2) lists().copies = 0;
      step.clear_outboxes();
    }
    if (!wait_for_node(channel_, 0)) return false;
    if (channel_.spans_nodes() && !exchange_messages<RowOps>(step)) return false;
    RowOps::add_terms(call_, step, lists());
    return true;
  }

 private:
  // Lists this rank's rows of the tokens that its neighbours hold, and tells them which those are.
  JAX_EP_DEVICE void list_copies(const Step& step, Choice next) const {
    JAX_EP_NO_UNROLL
    for (int n = Block::thread(); next.owner < channel_.layout().ranks;) {
      if (const Route route = channel_.route(next.owner); route.via != channel_.rank()) {
        std::byte* slot = step.slot(route.buffer);
        const int source = channel_.spans_nodes() ? route.source_index : 0;
        *mark(slot, source, channel_.topology().local, next.i) = next.row != nullptr;
        if (next.row) {
          list_copy({next.row, pushed_row(slot, source, next.i)});
          count_peer_bytes(channel_, route.via, tile_.bytes);
        }
      }
      if ((n += Block::size()) >= channel_.layout().ranks * choices_) return;
      next = load_choice(n);
    }
  }

  JAX_EP_DEVICE static void list_copy(RowCopy copy) {
    lists().copy[Atomics::increment(&lists().copies) - 1] = copy;
  }

  // A remote term gets the first row of its message. `exchange_messages` later adds its place.
  JAX_EP_DEVICE void list_terms(const Step& step) const {
    const int top_k = routing_.top_k;
    std::byte* slot = step.slot(channel_.own());
    block_for_reversed(choices_, [&](int i) {
      const int k = divide_small(i, top_k).remainder, choice = tokens_.choice(i, top_k);
      Term term{row_of(channel_.rank(), i), nullptr, call_.weighted ? call_.weights[choice] : 1};
      const int32_t* ranks = routing_.rank_of + choice - k;
      const int place = place_term(channel_, ranks, top_k, k, term);
      if (!SortKey(channel_, ranks[k]).is_owner()) {
        const Route route = channel_.route(ranks[k]);
        term.is_remote = channel_.spans_nodes() && route.distance > 0;
        if (term.is_remote) {
          const Section inbox = step.inbox(channel_.topology().forwarder_links[route.distance]);
          term.row = inbox.row(1, message_tile());
          term.mark = &inbox.place(i, message_tile());
        } else {
          term.row = pushed_row(slot, 0, i);
          term.mark = mark(slot, 0, route.local, i);
        }
      }
      lists().terms[i - k + place] = term;
    });
  }

  // Sends each remote source this node's rows of its tokens, and finds this rank's own in the
  // messages that come. Returns false on a fault.
  template <class RowOps>
  JAX_EP_DEVICE bool exchange_messages(const Step& step) const {
    const Topology& topology = channel_.topology();
    const Step message{channel_, tokens_, message_tile(), 0, 0};
    block_for((topology.sources - 1) * choices_, [&](int n) {
      const auto [remote, i] = divide_small(n, choices_);
      const std::byte* row = row_in_node(step, 1 + remote, i);
      if (std::byte* to = message.reserve(1 + remote, i, row != nullptr)) list_copy({row, to});
    });
    Block::sync();
    RowOps::copy_rows(call_, step, lists());
    message.post_outboxes([&](int link) { return link < topology.sources; });
    if (!wait_for_messages(channel_, 0)) return false;
    block_for(choices_, [&](int i) {
      Term& term = lists().terms[i];
      if (!term.is_remote) return;
      const int place = *term.mark;
      term.row = Section::is_absent(place, message_tile()) ? nullptr
                                                           : term.row + (place - 1) * tile_.bytes;
    });
    Block::sync();
    return true;
  }

  // A message has a row for each choice, so its tile counts each choice as a token.
  JAX_EP_DEVICE Tile message_tile() const {
    return {0, choices_, tile_.column, tile_.width, tile_.bytes, /*places_at=*/0};
  }

  // Returns the row that this node has for a source's choice `i`, or null.
  JAX_EP_DEVICE const std::byte* row_in_node(const Step& step, int source, int i) const {
    const Topology& topology = channel_.topology();
    std::byte* slot = step.slot(channel_.own());
    const std::byte* own = row_of(topology.source(0, source), i);
    bool was_pushed = false;
    JAX_EP_NO_UNROLL
    for (int local = 0; local < topology.node_size; ++local) {
      if (local != topology.local) was_pushed |= *mark(slot, source, local, i) != 0;
    }
    return was_pushed ? pushed_row(slot, source, i) : own;
  }

  // Returns this rank's row for the channel's choice `i` of `owner`, or null.
  JAX_EP_DEVICE const std::byte* row_of(int owner, int i) const {
    const int32_t row =
        routing_.row_of[routing_.choice(owner, 0) + tokens_.choice(i, routing_.top_k)];
    if (!routing_.is_row(row)) return nullptr;
    return call_.rows + (row * call_.width + tile_.column) * size_of(call_.element);
  }

  JAX_EP_DEVICE uint8_t* mark(std::byte* slot, int source, int local, int i) const {
    const int node_size = channel_.layout().extent.node_size;
    return reinterpret_cast<uint8_t*>(slot) + (source * node_size + local) * choices_ + i;
  }
  JAX_EP_DEVICE std::byte* pushed_row(std::byte* slot, int source, int i) const {
    const Extent& extent = channel_.layout().extent;
    const int marks_bytes = extent.sources * extent.node_size * choices_;
    return slot + ((marks_bytes + kRowAlignment - 1) & -kRowAlignment) +
           (source * choices_ + i) * tile_.bytes;
  }

  const CombineCall& call_;
  const Routing& routing_;
  const Channel& channel_;
  const ChannelTokens& tokens_;
  const Tile tile_;
  const int choices_;
};

template <class RowOps>
JAX_EP_DEVICE void run_direct_combine(const Comm& comm, int index, const CombineCall& call) {
  const ChannelTokens tokens(comm.layout, index, call.routing.tokens, call.tiling.slices);
  if (tokens.size == 0) return;
  Channel channel(comm, index, call.fingerprint);
  const bool is_claimed = claim_channel(channel, false, &call.routing);
  const DirectCombine direct(channel, tokens, call);
  const DirectCombine::Choice first = direct.load_choice(Block::thread());
  if (Block::thread() == 0) DirectCombine::lists().copies = 0;
  const auto body = [&] {
    if (!direct.run<RowOps>(first)) return false;
    channel.advance(1, 1);
    return true;
  };
  const bool ok = Block::all(is_claimed) && end_call(channel, body());
  close_combine(channel, tokens, call, ok);
}

}  // namespace jax_ep
