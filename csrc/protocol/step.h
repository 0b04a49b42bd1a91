// What dispatch and combine have in common: a tile, its sections, and its tokens of all ranks.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/messages.h"

namespace jax_ep {

// One rank's tile, as common/tiling.h lays it out.
struct Section {
  std::byte* base;

  JAX_EP_DEVICE uint32_t* words() const { return reinterpret_cast<uint32_t*>(base); }
  JAX_EP_DEVICE uint8_t& place(int i, const Tile& tile) const {
    return reinterpret_cast<uint8_t*>(base + tile.places_at)[i];
  }
  JAX_EP_DEVICE std::byte* row(int place, const Tile& tile) const {
    return base + tile.rows_at() + (place - 1) * tile.bytes;
  }
  // Places count from 1. A place beyond the tile counts as absent, so that no byte that a peer
  // has sent can lead outside the section.
  JAX_EP_DEVICE static bool is_absent(int place, const Tile& tile) {
    return place == 0 || place > tile.tokens;
  }
  // Returns null if token `i` is absent. Only a message has places; in other sections each token
  // lies at its own index.
  JAX_EP_DEVICE std::byte* find(int i, const Tile& tile) const {
    const int at = place(i, tile);
    return is_absent(at, tile) ? nullptr : row(at, tile);
  }
};

// The tile's token `i` of rank `source`. That is -1 if a neighbour has no such source.
struct TokenOfRank {
  int source, i;
  int position;  // Its index among all the tile's tokens that the same neighbour holds.
};

// Some of a tile's tokens. Each neighbour holds those of its source 0, then those of its source 1,
// and so on. This takes `count` of them from `first` on, of each of `neighbours` neighbours.
struct TokenRange {
  int first, count;
  int first_neighbour, neighbours;

  JAX_EP_DEVICE int size() const { return count * neighbours; }
  // Consecutive tokens belong to different neighbours, so that a block uses all the links at once.
  JAX_EP_DEVICE TokenOfRank at(int index, const Tile& tile) const {
    const auto [offset, neighbour] = divide(index, neighbours);
    const int position = first + offset;
    const auto [source, i] =
        Channel::spans_nodes() ? divide(position, tile.tokens) : Division{0, position};
    return {Channel::topology().source(first_neighbour + neighbour, source), i, position};
  }
};

struct Step {
  const Channel& channel;
  const ChannelTokens& tokens;
  Tile tile;
  int number;   // Within the node.
  int message;  // The number of the tile's messages.
  int64_t slot_at = channel.slot_at(number);
  int64_t link_slot_at = Transport::is_available() ? channel.link_slot_at(message) : 0;

  // Returns the index in the call of the tile's token `i`.
  JAX_EP_DEVICE int token(int i) const { return tokens.token(tile.first + i); }
  // Returns the index in a [T, K] array of the tile's choice `i`.
  JAX_EP_DEVICE int choice(int i, int top_k) const {
    return tokens.choice(tile.first * top_k + i, top_k);
  }

  // Returns the tile's tokens of every rank.
  JAX_EP_DEVICE TokenRange all_tokens() const {
    const Topology& topology = channel.topology();
    return {0, topology.most_sources * tile.tokens, 0, topology.node_size};
  }

  // These give the step's slot, and where the tile's message arrives on a link, at the rank that
  // has `buffer`.
  JAX_EP_DEVICE std::byte* slot(std::byte* buffer) const { return buffer + slot_at; }
  JAX_EP_DEVICE Section inbox(std::byte* buffer, int link) const {
    return {buffer + link_slot_at + 2 * (link - 1) * channel.state().section_bytes};
  }
  JAX_EP_DEVICE Section inbox(int link) const { return inbox(channel.own(), link); }
  JAX_EP_DEVICE Section outbox(int link) const {
    return {inbox(link).base + channel.state().section_bytes};
  }

  // Empties the outboxes. A barrier must follow.
  JAX_EP_DEVICE void clear_outboxes() const {
    block_for(channel.topology().links, [&](int link) { channel.state().outbox_rows[link] = 0; });
  }
  // Gives token `i` the next place in an outbox, or marks it as absent. Returns its row or null.
  // One thread calls it, once for each token. The receiver looks each token up, so the order in
  // which the threads come does not matter.
  JAX_EP_DEVICE std::byte* reserve(int link, int i, bool is_present) const {
    const int place = is_present ? Atomics::increment(&channel.state().outbox_rows[link]) : 0;
    outbox(link).place(i, tile) = place;
    return is_present ? outbox(link).row(place, tile) : nullptr;
  }
  // Sends the outbox of each link for which `is_filled(link)`, and only a signal on the others.
  template <class IsFilled>
  JAX_EP_DEVICE void post_outboxes(IsFilled is_filled) const {
    post_messages(channel, message, [&](int link) {
      const int rows = tile.bytes ? channel.state().outbox_rows[link] : 0;
      return Payload{inbox(channel.topology().link[link].index_there).base, outbox(link).base,
                     is_filled(link) ? tile.rows_at() + rows * tile.bytes : 0};
    });
  }
};

// Returns the tiling for this epoch.
JAX_EP_DEVICE Tiling tiling_in_force(const Channel& channel, const Tiling& tiling) {
  return channel.spans_nodes() ? tiling.within(channel.state().section_bytes) : tiling;
}

// Calls `use(index among the channel's choices, index in a [T, K] array)` for each of them.
template <class Use>
JAX_EP_DEVICE void for_each_choice(const ChannelTokens& tokens, int top_k, Use use) {
  block_for(tokens.size * top_k, [&](int i) { use(i, tokens.choice(i, top_k)); });
}

}  // namespace jax_ep
