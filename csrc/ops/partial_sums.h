// Where the partial sums of a combine in one node lie.
//
// A rank sums its rows of a token, and pushes the sum into the slot of the token's owner. A slot
// begins with a mark for each token and each rank, which says in which of the token's inboxes that
// rank's sum is.
//
// A token has an inbox for each rank. If it has fewer choices than that, it has one for each
// choice, and a rank takes that of its first. So a step does not shrink in a large node.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct ReduceStep : Step {
  int inboxes;

  JAX_EP_DEVICE TokenRange own_tokens() const { return {tile.tokens, 0, 1}; }
  JAX_EP_DEVICE TokenRange others_tokens() const { return {tile.tokens, 1, senders() - 1}; }

  // Notes at the owner of `token` whether this rank has a sum for it. `choice` is its first choice
  // with a row here, or -1. Returns where to push the sum, or null if there is none. One thread
  // calls it.
  JAX_EP_DEVICE std::byte* reserve_inbox(TokenOfRank token, int choice) const {
    const int local = channel.topology().local;
    const int inbox = inboxes == channel.layout().extent.node_size ? local : choice;
    std::byte* theirs = slot(channel.route(token.source).buffer);
    marks(theirs, token.i)[local] = choice < 0 ? 0 : inbox + 1;
    if (choice < 0) return nullptr;
    count_peer_bytes(channel, token.source, tile.bytes);
    return inbox_row(theirs, token.i, inbox);
  }

  // These give the sums that the node's ranks have sent for this rank's token `i`, in the order in
  // which they are added. `sent_sum` returns null where there is none.
  JAX_EP_DEVICE int senders() const { return channel.topology().node_size; }
  JAX_EP_DEVICE const std::byte* sent_sum(int i, int sender) const {
    if (sender == channel.topology().local) return nullptr;
    std::byte* own = slot(channel.own());
    const int mark = marks(own, i)[sender];
    return mark == 0 || mark > inboxes ? nullptr : inbox_row(own, i, mark - 1);
  }

 private:
  JAX_EP_DEVICE Mark* marks(std::byte* slot, int i) const {
    return reinterpret_cast<Mark*>(slot) + i * senders();
  }
  JAX_EP_DEVICE std::byte* inbox_row(std::byte* slot, int i, int inbox) const {
    return slot + align_rows(sizeof(Mark) * tile.tokens * senders()) +
           (i * inboxes + inbox) * tile.bytes;
  }
};

}  // namespace jax_ep
