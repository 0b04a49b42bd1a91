// What dispatch and combine have in common: a step, and the sections of its slot.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/loops.h"
#include "csrc/protocol/messages.h"

namespace jax_ep {

// A section holds some of a tile's tokens. Its header gives each token's place, from 1, or 0 if the
// token is absent. The rows follow in the order of their places.
struct Section {
  std::byte* base;

  JAX_EP_DEVICE uint8_t& place(int i) const { return reinterpret_cast<uint8_t*>(base)[i]; }
  JAX_EP_DEVICE std::byte* row(int place, const Tile& tile) const {
    return base + kHeaderBytes + (place - 1) * tile.bytes;
  }
  // Returns null if token `i` is absent.
  JAX_EP_DEVICE std::byte* find(int i, const Tile& tile) const {
    const int at = place(i);
    return at == 0 || at > tile.tokens ? nullptr : row(at, tile);
  }
};

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct Step {
  const Channel& channel;
  const ChannelTokens& tokens;
  Tile tile;
  int number;
  int64_t section_bytes;

  // For token `i` of the tile, `token` gives its index in the call, and `scalars` the index of its
  // first choice among the channel's choices.
  JAX_EP_DEVICE int token(int i) const { return tokens.token(tile.first + i); }
  JAX_EP_DEVICE int scalars(int i, int top_k) const { return (tile.first + i) * top_k; }

  template <class Call>
  JAX_EP_DEVICE const float* weights(const Call& call, int source, int i) const {
    const int top_k = call.routing.top_k;
    if (source == channel.rank()) return call.weights + token(i) * top_k;
    const Route route = channel.route(source);
    return channel.weights(route.buffer, route.source_index) + scalars(i, top_k);
  }
  JAX_EP_DEVICE float* weight_grads(int source, int i, int top_k) const {
    const Route route = channel.route(source);
    return channel.weight_grads(route.buffer, route.source_index) + scalars(i, top_k);
  }

  JAX_EP_DEVICE Section section(std::byte* buffer, int index) const {
    return {channel.slot(buffer, number) + index * section_bytes};
  }
  JAX_EP_DEVICE Section own_section(int index) const { return section(channel.own(), index); }

  // Sends the tokens that are `wanted(i)` to rank `to` as one message, with no gaps between them.
  // `fill()` writes their rows into `outbox`, once its header is there.
  template <class Wanted, class Fill>
  JAX_EP_DEVICE void put_tile(int to, Section target, Section outbox, Wanted wanted,
                              Fill fill) const {
    const int count = block_scan<1>(
        tile.tokens, [&](int i) { return int{outbox.place(i) = wanted(i)}; },
        [&](int i, int before) { outbox.place(i) *= before + 1; });
    Block::sync();
    fill();
    const int64_t bytes = kHeaderBytes + count * tile.bytes;
    put_message(channel, kTile, number, to, target.base, outbox.base, bytes);
  }
};

// Makes step `number` of a call, which moves the channel's tile `index`.
JAX_EP_DEVICE Step make_step(const Channel& channel, const ChannelTokens& tokens,
                             const Tiling& tiling, int index, int number) {
  return {channel, tokens, tiling.tile(tokens, index), number, tiling.section_bytes()};
}

// Calls `use(index in the channel's scalars, index in a [T, K] array)` for the channel's choices.
template <class Use>
JAX_EP_DEVICE void for_each_choice(const ChannelTokens& tokens, int top_k, Use use) {
  block_for(tokens.size * top_k, [&](int i) { use(i, tokens.choice(i, top_k)); });
}

// Publishes the router weights of the channel's tokens, as part of step 0. Only a token's owner has
// them, and the ranks that hold its rows need them.
JAX_EP_DEVICE void scatter_weights(const Channel& channel, const ChannelTokens& tokens, int top_k,
                                   const float* weights) {
  if (channel.layout().ranks == 1) return;
  float* own = channel.weights(channel.own(), 0);
  for_each_choice(tokens, top_k, [&](int i, int choice) { own[i] = weights[choice]; });
  for_each_forwarder(channel, [&](int, int forwarder, int source) {
    const int64_t bytes = sizeof(float) * tokens.size * top_k;
    put_message(channel, kWeights, 0, forwarder, channel.weights(channel.own(), source), own,
                bytes);
  });
}

}  // namespace jax_ep
