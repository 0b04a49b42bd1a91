#include "csrc/common/topology.h"

#include <algorithm>
#include <map>

namespace jax_ep {
namespace {

// Groups the ranks by node. Nodes with no rank left are skipped, so the numbers have no gaps.
class Nodes {
 public:
  explicit Nodes(const std::vector<int>& labels) : node_of_(labels.size()), place_(labels.size()) {
    std::map<int, std::vector<int>> by_label;
    for (size_t rank = 0; rank < labels.size(); ++rank) {
      if (labels[rank] >= 0) by_label[labels[rank]].push_back(rank);
    }
    for (const auto& [label, ranks] : by_label) {
      for (const int rank : ranks) {
        node_of_[rank] = size();
        place_[rank] = ranks_++;
      }
      members_.push_back(ranks);
    }
  }

  int size() const { return members_.size(); }
  int ranks() const { return ranks_; }
  int of(int rank) const { return node_of_[rank]; }
  int local(int rank) const { return place_[rank] - place_[members(of(rank))[0]]; }
  const std::vector<int>& members(int node) const { return members_[node]; }

  // Returns the forwarder of `rank` in `node`. The remote ranks are dealt to the node's ranks in
  // turn. Between nodes of equal size, that pairs ranks with the same local index, which on most
  // clusters share a rail.
  int forwarder(int rank, int node) const {
    const int count = members_[node].size();
    return members_[node][(place_[rank] - (of(rank) > node ? count : 0)) % count];
  }

  // Lists the sources of `via` with the nearest node first, so that the forwarders do not all serve
  // the same node first.
  std::vector<int> source_ranks(int via) const {
    const int home = of(via);
    std::vector<int> ranks{via};
    for (int distance = 1; distance < size(); ++distance) {
      for (const int rank : members_[(home + distance) % size()]) {
        if (forwarder(rank, home) == via) ranks.push_back(rank);
      }
    }
    return ranks;
  }

 private:
  int ranks_ = 0;
  std::vector<int> node_of_;
  std::vector<int> place_;  // Each rank's index when all are listed node by node.
  std::vector<std::vector<int>> members_;
};

}  // namespace

void Topology::describe(const std::vector<int>& node_of, int rank) {
  const Nodes all(node_of);
  const int home = all.of(rank);
  this->rank = rank;
  nodes = all.size();
  node_size = all.members(home).size();
  local = all.local(rank);
  excluded = node_of.size() - all.ranks();

  std::fill_n(routes, node_of.size(), Route{nullptr, static_cast<int16_t>(rank), 0, -1});
  for (int i = 0; i < node_size; ++i) {
    const int via = neighbours[i] = all.members(home)[(local + i) % node_size];
    const std::vector<int> ranks = all.source_ranks(via);
    for (size_t source = 0; source < ranks.size(); ++source) {
      Route& route = routes[ranks[source]];
      route.via = via;
      route.source_index = source;
      route.distance = (all.of(ranks[source]) - home + nodes) % nodes;
    }
  }

  const std::vector<int> mine = all.source_ranks(rank);
  sources = mine.size();
  std::copy(mine.begin(), mine.end(), source_ranks);
  for (int distance = 1; distance < nodes; ++distance) {
    forwarders[distance] = all.forwarder(rank, (home + distance) % nodes);
    const std::vector<int> ranks = all.source_ranks(forwarders[distance]);
    index_at_forwarder[distance] = std::find(ranks.begin(), ranks.end(), rank) - ranks.begin();
  }
}

Extent Extent::of(const std::vector<std::vector<int>>& groups) {
  Extent extent;
  for (const std::vector<int>& node_of : groups) {
    const Nodes all(node_of);
    extent.nodes = std::max(extent.nodes, all.size());
    for (int node = 0; node < all.size(); ++node) {
      const int size = all.members(node).size();
      for (int left = ceil_div(size, 2); left <= size; ++left) {
        const int sources = 1 + ceil_div(all.ranks() - size, left);
        extent.sources = std::max(extent.sources, sources);
        extent.inboxes = std::max(extent.inboxes, sources * left);
      }
    }
  }
  return extent;
}

}  // namespace jax_ep
