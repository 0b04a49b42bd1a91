// A scatter shows each rank's tiles to all ranks. Dispatch, planning and the router weights use it.
//
// A rank stages a tile, which means that it writes it into sections: one in its own slot, for its
// neighbours to pull, and one in its outbox for each forwarder. The ranks of the other node pull
// that one from the forwarder's inbox.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct ScatterStep : Step {
  Header header;

  // Returns the section in which this rank reads the tile of `rank`, which must not be excluded.
  JAX_EP_DEVICE Section source(int rank) const {
    const Route route = channel.route(rank);
    if (channel.spans_nodes() && route.source_index > 0) {
      return inbox(route.buffer, route.source_index);
    }
    return {slot(route.buffer)};
  }

  // These give the sections that this rank writes. Target 0 is its own slot, and the others are the
  // outboxes of its links.
  JAX_EP_DEVICE int targets() const { return channel.spans_nodes() ? channel.topology().links : 1; }
  JAX_EP_DEVICE Section target(int index) const {
    return index > 0 ? outbox(index) : Section{slot(channel.own())};
  }
  // Whether another rank reads that target.
  JAX_EP_DEVICE bool is_read(int index) const {
    const Topology& topology = channel.topology();
    return index > 0 ? topology.link[index].is_forwarder : topology.node_size > 1;
  }

  // Writes `word(i)` for i < count into the header of every target, from word `first` on. The first
  // warps stay free to stage tokens meanwhile.
  template <class Word>
  JAX_EP_DEVICE void write_header(int first, int count, Word word) const {
    block_for_reversed(count, [&](int i) {
      const uint32_t value = word(i);
      JAX_EP_NO_UNROLL
      for (int index = 0; index < targets(); ++index) {
        if (is_read(index)) target(index).words()[first + i] = value;
      }
    });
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

// Runs `steps` steps. `stage(n)` writes this rank's data, `post(n)` sends its messages, and
// `receive(n)` reads the data of all ranks. Returns false on a fault.
//
// Each wait has other work before it: a message travels while its sender receives the step before,
// and a signal within the node while its sender stages the step after.
template <class Stage, class Post, class Receive>
JAX_EP_DEVICE bool run_scatter(Channel& channel, int steps, Stage stage, Post post,
                               Receive receive) {
  const bool spans_nodes = channel.spans_nodes();
  JAX_EP_NO_UNROLL
  for (int n = 0; n <= steps; ++n) {
    if (spans_nodes && n > 0) {
      if (!wait_for_messages(channel, n - 1, /*announces=*/n == 1)) return false;
      signal_node(channel, n - 1);
    }
    if (n < steps) stage(n);
    if (n < steps && !spans_nodes) signal_node(channel, n);
    if (n > 0 && !wait_for_node(channel, n - 1)) return false;
    // The post must follow that wait. The receiver's neighbours pull from its inbox too, and only
    // this node's signals show that every rank has finished with the inbox that it will overwrite.
    if (spans_nodes && n < steps) post(n);
    if (n > 0) receive(n - 1);
  }
  channel.advance(steps, steps);
  return true;
}

// Scatters the channel's tiles. `stage` and `receive` take a ScatterStep.
template <class Stage, class Receive>
JAX_EP_DEVICE bool scatter_tiles(Channel& channel, const ChannelTokens& tokens, const Tiling& given,
                                 Stage stage, Receive receive) {
  const Tiling tiling = tiling_in_force(channel, given);
  const auto step = [&](int n) {
    return ScatterStep{{channel, tokens, tiling.tile(tokens, n), n, n}, tiling.header};
  };
  return run_scatter(
      channel, tiling.size(tokens), [&](int n) { stage(step(n)); },
      [&](int n) {
        step(n).post_outboxes([&](int link) { return channel.topology().link[link].is_forwarder; });
      },
      [&](int n) { receive(step(n)); });
}

}  // namespace jax_ep
