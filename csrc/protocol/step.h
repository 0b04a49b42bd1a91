// What dispatch and combine have in common: a tile, its sections, and its tokens of all ranks.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/signals.h"

namespace jax_ep {

// One rank's tile, as common/tiling.h lays it out.
struct Section {
  std::byte* base;

  JAX_EP_DEVICE uint32_t* words() const { return reinterpret_cast<uint32_t*>(base); }
  JAX_EP_DEVICE std::byte* row(int i, const Tile& tile) const {
    return base + tile.rows_at + i * tile.bytes;
  }
};

// The tile's token `i` of rank `source`.
struct TokenOfRank {
  int source, i;
};

// The tile's tokens of `neighbours` neighbours, from `first_neighbour` on.
struct TokenRange {
  int tokens;
  int first_neighbour, neighbours;

  JAX_EP_DEVICE int size() const { return tokens * neighbours; }
  // Consecutive tokens belong to different neighbours, so that a block uses all the links at once.
  JAX_EP_DEVICE TokenOfRank at(int index) const {
    const auto [i, neighbour] = divide(index, neighbours);
    return {Channel::topology().neighbour(first_neighbour + neighbour), i};
  }
};

struct Step {
  const Channel& channel;
  const ChannelTokens& tokens;
  Tile tile;
  int number;
  int64_t slot_at = channel.slot_at(number);

  // Returns the index in the call of the tile's token `i`.
  JAX_EP_DEVICE int token(int i) const { return tokens.token(tile.first + i); }
  // Returns the index in a [T, K] array of the tile's choice `i`.
  JAX_EP_DEVICE int choice(int i, int top_k) const {
    return tokens.choice(tile.first * top_k + i, top_k);
  }

  // Returns the tile's tokens of every rank of the node.
  JAX_EP_DEVICE TokenRange all_tokens() const {
    return {tile.tokens, 0, channel.topology().node_size};
  }

  // Returns the step's slot at the rank that has `buffer`.
  JAX_EP_DEVICE std::byte* slot(std::byte* buffer) const { return buffer + slot_at; }
};

// Calls `use(index among the channel's choices, index in a [T, K] array)` for each of them.
template <class Use>
JAX_EP_DEVICE void for_each_choice(const ChannelTokens& tokens, int top_k, Use use) {
  block_for(tokens.size * top_k, [&](int i) { use(i, tokens.choice(i, top_k)); });
}

}  // namespace jax_ep
