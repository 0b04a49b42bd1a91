// A scatter shows each rank's tiles to all ranks of one node. Dispatch, planning and the router
// weights use it. A rank stages a tile in its own slot, from which its neighbours pull it.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct ScatterStep : Step {
  Header header;

  // Returns the section in which this rank reads the tile of `rank`, which must not be excluded.
  JAX_EP_DEVICE Section source(int rank) const { return {slot(channel.route(rank).buffer)}; }

  // This rank stages its tile in one place.
  JAX_EP_DEVICE int targets() const { return 1; }
  JAX_EP_DEVICE Section target() const { return {slot(channel.own())}; }
  JAX_EP_DEVICE bool has_readers() const { return channel.topology().node_size > 1; }

  // Writes `word(i)` for i < count into the header, from word `first` on. The first warps stay free
  // to stage tokens meanwhile.
  template <class Word>
  JAX_EP_DEVICE void write_header(int first, int count, Word word) const {
    if (!has_readers()) return;
    block_for_reversed(count, [&](int i) { target().words()[first + i] = word(i); });
  }

  // Returns the header's first word of the array with that index.
  JAX_EP_DEVICE int array_at(int index, int top_k) const {
    return header.words + index * tile.tokens * top_k;
  }
  // Writes the tile's part of `values`, which is [T, K], as the header's array with that index.
  JAX_EP_DEVICE void write_array(int index, int top_k, const float* values) const {
    write_header(array_at(index, top_k), tile.tokens * top_k, [&](int i) {
      const float value = values[choice(i, top_k)];
      return bit_cast<uint32_t>(value);
    });
  }
  // Copies the header's array with that index from every rank into `all`, which is [R, T, K]. `own`
  // is this rank's. A barrier must follow.
  JAX_EP_DEVICE void gather_array(int index, const Routing& routing, const float* own,
                                  float* all) const {
    const int top_k = routing.top_k, each = tile.tokens * top_k, first = array_at(index, top_k);
    map_in_runs<2>(
        channel.layout().ranks * each, Block::thread(), Block::size(),
        [&](int i) {
          const auto [rank, j] = divide(i, each);
          if (channel.route(rank).is_excluded()) return 0.0f;
          if (rank == channel.rank()) return own[choice(j, top_k)];
          const uint32_t word = source(rank).words()[first + j];
          return bit_cast<float>(word);
        },
        [](int, float value) { return value; },
        [&](int i, float value) {
          const auto [rank, j] = divide(i, each);
          all[routing.choice(rank, 0) + choice(j, top_k)] = value;
        });
  }
};

// Scatters the channel's tiles. `stage` writes this rank's data, and `receive` reads that of all
// ranks; both take a ScatterStep. Returns false on a fault.
//
// A rank stages each tile before it receives the one before, so it has work while a signal travels.
template <class Stage, class Receive>
JAX_EP_DEVICE bool scatter_tiles(Channel& channel, const ChannelTokens& tokens,
                                 const Tiling& tiling, Stage stage, Receive receive) {
  const auto step = [&](int n) {
    return ScatterStep{{channel, tokens, tiling.tile(tokens, n), n}, tiling.header};
  };
  const int steps = tiling.size(tokens);
  JAX_EP_NO_UNROLL
  for (int n = 0; n <= steps; ++n) {
    if (n < steps) {
      stage(step(n));
      signal_node(channel, n);
    }
    if (n == 0) continue;
    if (!wait_for_node(channel, n - 1)) return false;
    receive(step(n - 1));
  }
  channel.advance(steps);
  return true;
}

}  // namespace jax_ep
