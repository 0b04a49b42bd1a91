// A scatter shows each rank's tiles to all ranks. Dispatch, planning and the router weights use it.
//
// A rank stages a tile, which means that it writes it into sections. In a small call in one node,
// it pushes a section into the slot of each neighbour. Otherwise it writes one into its own slot,
// for the neighbours to pull, and one into its outbox for each forwarder. The ranks of the other
// node pull that one from the forwarder's inbox.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep {

// The protocol hands this to a backend's RowOps, which moves the rows of the step.
struct ScatterStep : Step {
  Header header;
  int pushed_bytes;

  // Returns the section in which this rank reads the tile of `rank`, which must not be excluded.
  JAX_EP_DEVICE Section source(int rank) const {
    const Route route = channel.route(rank);
    if (channel.spans_nodes() && route.source_index > 0) {
      return inbox(route.buffer, route.source_index);
    }
    return {slot(pushed_bytes ? channel.own() : route.buffer) + route.local * pushed_bytes};
  }

  // These give the sections that this rank writes. Target 0 is in its own slot, and the others are
  // those of its neighbours or of its links.
  JAX_EP_DEVICE int targets() const {
    return pushed_bytes ? channel.topology().node_size : channel.topology().links;
  }
  JAX_EP_DEVICE Section target(int index) const {
    if (channel.spans_nodes() && index > 0) return outbox(index);
    const Topology& topology = channel.topology();
    std::byte* buffer = channel.route(topology.neighbour(index)).buffer;
    return {slot(buffer) + topology.local * pushed_bytes};
  }
  // Whether another rank reads that target.
  JAX_EP_DEVICE bool is_read(int index) const {
    if (index == 0) return !pushed_bytes && channel.topology().node_size > 1;
    return pushed_bytes || channel.topology().link[index].is_forwarder;
  }

  // Calls `write(words, index, i)` for each i < count and each target that is read. `words` is the
  // header of the target with that index. The first warps stay free to stage tokens meanwhile.
  template <class Write>
  JAX_EP_DEVICE void write_headers(int count, Write write) const {
    block_for_reversed(targets() * count, [&](int n) {
      const auto [index, i] = divide(n, count);
      if (is_read(index)) write(target(index).words(), index, i);
    });
  }

  // Returns the header's first word of the array with that index.
  JAX_EP_DEVICE int array_at(int index, int top_k) const {
    return header.words + index * tile.tokens * top_k;
  }
  // Writes the tile's part of `values`, which is [T, K], as the header's array with that index.
  JAX_EP_DEVICE void write_array(int index, int top_k, const float* values) const {
    write_headers(tile.tokens * top_k, [&](uint32_t* words, int, int i) {
      const float value = values[choice(i, top_k)];
      words[array_at(index, top_k) + i] = bit_cast<uint32_t>(value);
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
    return ScatterStep{
        {channel, tokens, tiling.tile(tokens, n), n, n}, tiling.header, tiling.pushed_bytes};
  };
  return run_scatter(
      channel, tiling.size(tokens), [&](int n) { stage(step(n)); },
      [&](int n) {
        step(n).post_outboxes([&](int link) { return channel.topology().link[link].is_forwarder; });
      },
      [&](int n) { receive(step(n)); });
}

}  // namespace jax_ep
