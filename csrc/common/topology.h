// How a group's ranks lie in nodes. The ranks of one node map each other's buffers.
//
// Every rank has a forwarder in each other node, and all its traffic with that node passes through
// it. A rank's sources are the ranks whose tokens it holds for its node: source 0 is the rank
// itself, and the rest are the remote ranks that it forwards for. An excluded rank is in no node.
#pragma once

#include <vector>

#include "csrc/common/limits.h"
#include "csrc/common/portable.h"

namespace jax_ep {

// How this rank reaches the tokens of one rank.
struct alignas(16) Route {
  std::byte* buffer;     // The buffer of `via`.
  int16_t via;           // The rank itself if it is in this node, or else its forwarder here.
  int16_t source_index;  // Its index among the sources of `via`.
  int16_t distance;      // Its node's number minus this node's, modulo the number of nodes.

  // For an excluded rank, `via` is this rank, so that no sum is ever sent to it.
  JAX_EP_HOST_DEVICE bool is_excluded() const { return distance < 0; }
};

// The group as one rank sees it.
struct Topology {
  int rank;
  int nodes;
  int node_size;
  int local;  // This rank's index within its node.
  int sources;
  int excluded;  // The number of excluded ranks.
  Route routes[kMaxRanks];
  int16_t neighbours[kMaxRanks];          // This node's ranks, starting with this rank.
  int16_t source_ranks[kMaxRanks];        // The rank of each source.
  int16_t forwarders[kMaxRanks];          // This rank's forwarders, by their distance.
  int16_t index_at_forwarder[kMaxRanks];  // This rank's index among each forwarder's sources.
  int32_t processes[kMaxRanks];           // The transport's number for each rank.

  // Works out the topology of `rank` from each rank's node, which is -1 for an excluded rank. The
  // caller fills in the buffers and the processes.
  void describe(const std::vector<int>& node_of, int rank);
};

// Upper bounds on the topology, by which the buffer is sized. They hold for every rank of the given
// groups, as long as each node keeps at least half of its ranks.
struct Extent {
  int nodes = 1;
  int sources = 1;
  int inboxes = 1;  // A rank's sources, multiplied by the ranks of its node.

  static Extent of(const std::vector<std::vector<int>>& groups);
};

}  // namespace jax_ep
