// Where the partial sums of a combine lie, in one step within a node.
//
// A rank sums its rows of a token, and pushes the sum into the slot of the rank that adds the token
// up. That is its owner, or the owner's forwarder in this node. A slot begins with a mark for each
// token and each rank of the node, which says in which of the token's inboxes that rank's sum is.
//
// A token has an inbox for each rank of the node. If it has fewer choices than that, it has one for
// each choice, and a rank takes that of its first. So a step does not shrink in a large node.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct ReduceStep : Step {
  // Each rank adds up `count` of the tile's tokens, from `first` on, in the order of a TokenRange.
  int first, count;
  int inboxes;

  // Whether the ranks add up some of their own tokens, and some of those that they forward for.
  JAX_EP_DEVICE bool is_for_owners() const { return first < tile.tokens; }
  JAX_EP_DEVICE bool is_for_forwarders() const { return first + count > tile.tokens; }
  JAX_EP_DEVICE TokenRange tokens_added_here(bool as_owner) const {
    const int begin = as_owner ? first : max(first, tile.tokens);
    const int end = as_owner ? min(first + count, tile.tokens) : first + count;
    return {begin, end - begin, 0, 1};
  }
  JAX_EP_DEVICE TokenRange tokens_added_elsewhere() const {
    return {first, count, 1, channel.topology().node_size - 1};
  }

  // Notes at the rank that adds up `token` whether this rank has a sum for it. `choice` is its
  // first choice with a row here, or -1. Returns where to push the sum, or null if there is none.
  // One thread calls it.
  JAX_EP_DEVICE std::byte* reserve_inbox(TokenOfRank token, int choice) const {
    const Route route = channel.route(token.source);
    const int local = channel.topology().local;
    const int inbox = inboxes == channel.layout().extent.node_size ? local : choice;
    std::byte* theirs = slot(route.buffer);
    marks(theirs, token)[local] = choice < 0 ? 0 : inbox + 1;
    if (choice < 0) return nullptr;
    count_peer_bytes(channel, route.via, tile.bytes);
    return inbox_row(theirs, token, inbox);
  }

  // These give the sums that other ranks have sent for a token, in the order in which they are
  // added: for an owner those of the other nodes, with the farthest first, and then those of this
  // node's ranks. `sent_sum` returns null where there is none.
  JAX_EP_DEVICE int senders(bool as_owner) const {
    return remote_senders(as_owner) + channel.topology().node_size;
  }
  JAX_EP_DEVICE const std::byte* sent_sum(TokenOfRank token, int sender) const {
    const Topology& topology = channel.topology();
    const int local = sender - remote_senders(token.position < tile.tokens);
    if (local < 0) return inbox(topology.forwarder_links[-local]).find(token.i, tile);
    if (local == topology.local) return nullptr;
    std::byte* own = slot(channel.own());
    const int mark = marks(own, token)[local];
    return mark == 0 || mark > inboxes ? nullptr : inbox_row(own, token, mark - 1);
  }

  // Returns a forwarder's row for the total of `token` in the outbox to its owner, or null if there
  // is neither a row of it here nor a sum that was sent. One thread calls it.
  JAX_EP_DEVICE std::byte* reserve_total(TokenOfRank token, bool has_terms) const {
    return reserve(channel.route(token.source).source_index, token.i, has_terms);
  }

 private:
  JAX_EP_DEVICE int remote_senders(bool as_owner) const {
    return channel.spans_nodes() && as_owner ? channel.topology().nodes - 1 : 0;
  }
  JAX_EP_DEVICE Mark* marks(std::byte* slot, TokenOfRank token) const {
    return reinterpret_cast<Mark*>(slot) + (token.position - first) * channel.topology().node_size;
  }
  JAX_EP_DEVICE std::byte* inbox_row(std::byte* slot, TokenOfRank token, int inbox) const {
    const int marks_bytes = sizeof(Mark) * count * channel.topology().node_size;
    return slot + ((marks_bytes + kRowAlignment - 1) & -kRowAlignment) +
           ((token.position - first) * inboxes + inbox) * tile.bytes;
  }
};

// Goes through the steps of a combine in their order.
//
// In one node, each tile is one step. Across nodes, a tile takes some steps for the remote sources'
// tokens, and some for the owners'. Those come after the next tile's steps for the remote sources,
// so that the block has work while the messages travel. If there is only one tile, and a slot has
// room for all its tokens, a single step serves both kinds.
class ReduceOrder {
 public:
  JAX_EP_DEVICE ReduceOrder(const Channel& channel, const ChannelTokens& tokens,
                            const CombineCall& call)
      : channel_(channel),
        tokens_(tokens),
        call_(call),
        tiling_(tiling_in_force(channel, call.tiling)) {
    if (!channel.spans_nodes()) tiling_.tokens = min(tiling_.tokens, call.step_tokens);
    tiles_ = tiling_.size(tokens);
    is_one_step_ = channel.spans_nodes() && tiles_ == 1 &&
                   channel.topology().most_sources * tokens.size <= call.step_tokens;
  }

  // The place of one step in the order. `first` is as in ReduceStep.
  struct Position {
    int tile, first;
  };

  JAX_EP_DEVICE int tiles() const { return tiles_; }
  JAX_EP_DEVICE Position begin() const { return has_remote_steps() ? remote(0) : own(0); }
  JAX_EP_DEVICE bool is_end(Position at) const { return at.tile == tiles_; }

  JAX_EP_DEVICE Position next(Position at) const {
    if (!has_remote_steps()) return own(at.tile + 1);
    const ReduceStep now = step(at, 0);
    if (!is_last_of_its_kind(now)) return {at.tile, at.first + now.count};
    if (now.is_for_owners()) return at.tile + 2 < tiles_ ? remote(at.tile + 2) : own(at.tile + 1);
    if (at.tile > 0) return own(at.tile - 1);
    return tiles_ > 1 ? remote(1) : own(0);
  }

  JAX_EP_DEVICE ReduceStep step(Position at, int number) const {
    const Tile tile = tiling_.tile(tokens_, at.tile);
    const int count = min(call_.step_tokens, end_of_kind(tile, at.first) - at.first);
    return {{channel_, tokens_, tile, number, at.tile}, at.first, count, call_.inboxes};
  }

  // Whether it is the tile's last step for the remote sources, or its last for the owners.
  JAX_EP_DEVICE bool is_last_of_its_kind(const ReduceStep& step) const {
    return step.first + step.count == end_of_kind(step.tile, step.first);
  }

 private:
  // Whether the remote sources' tokens take other steps than the owners'.
  JAX_EP_DEVICE bool has_remote_steps() const { return channel_.spans_nodes() && !is_one_step_; }
  JAX_EP_DEVICE static Position own(int tile) { return {tile, 0}; }
  JAX_EP_DEVICE Position remote(int tile) const {
    return {tile, tiling_.tile(tokens_, tile).tokens};
  }
  JAX_EP_DEVICE int end_of_kind(const Tile& tile, int first) const {
    if (first < tile.tokens && !is_one_step_) return tile.tokens;
    return channel_.topology().most_sources * tile.tokens;
  }

  const Channel& channel_;
  const ChannelTokens& tokens_;
  const CombineCall& call_;
  Tiling tiling_;
  int tiles_;
  bool is_one_step_;
};

}  // namespace jax_ep
