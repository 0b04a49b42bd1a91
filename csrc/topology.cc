#include "csrc/topology.h"

#include <algorithm>

namespace jax_ep {
namespace {

class Nodes {
 public:
  explicit Nodes(const std::vector<int>& node_of) : node_of_(node_of) {
    members_.resize(*std::max_element(node_of.begin(), node_of.end()) + 1);
    for (size_t rank = 0; rank < node_of.size(); ++rank) {
      local_.push_back(members_.at(node_of[rank]).size());
      members_[node_of[rank]].push_back(rank);
    }
  }

  int size() const { return members_.size(); }
  int local(int rank) const { return local_[rank]; }
  const std::vector<int>& members(int node) const { return members_[node]; }

  // Ranks at the same place in their nodes pair up, which on most clusters keeps them on one rail.
  int gateway(int rank, int node) const {
    return members_[node].at(local_[rank] % members_[node].size());
  }

  // The ranks of `via`'s lanes, nearest node first, so that no node is everyone's first.
  std::vector<int> served(int via) const {
    const int home = node_of_[via];
    std::vector<int> ranks{via};
    for (int distance = 1; distance < size(); ++distance) {
      for (const int rank : members_[(home + distance) % size()]) {
        if (gateway(rank, home) == via) ranks.push_back(rank);
      }
    }
    return ranks;
  }

 private:
  const std::vector<int>& node_of_;
  std::vector<int> local_;
  std::vector<std::vector<int>> members_;
};

}  // namespace

void Topology::describe(const std::vector<int>& node_of, int rank) {
  const Nodes all(node_of);
  const int home = node_of.at(rank);
  this->rank = rank;
  nodes = all.size();
  node_size = all.members(home).size();
  local = all.local(rank);

  for (int i = 0; i < node_size; ++i) {
    const int via = neighbours[i] = all.members(home)[(local + i) % node_size];
    const std::vector<int> ranks = all.served(via);
    for (size_t lane = 0; lane < ranks.size(); ++lane) {
      Route& route = routes[ranks[lane]];
      route.via = via;
      route.lane = lane;
      route.distance = (node_of[ranks[lane]] - home + nodes) % nodes;
    }
  }

  const std::vector<int> mine = all.served(rank);
  lanes = mine.size();
  std::copy(mine.begin(), mine.end(), served);
  for (int distance = 0; distance < nodes; ++distance) {
    gateways[distance] = all.gateway(rank, (home + distance) % nodes);
    const std::vector<int> ranks = all.served(gateways[distance]);
    gateway_lanes[distance] = std::find(ranks.begin(), ranks.end(), rank) - ranks.begin();
  }
}

Extent Extent::of(const std::vector<std::vector<int>>& groups) {
  Extent extent;
  for (const std::vector<int>& node_of : groups) {
    const Nodes all(node_of);
    extent.nodes = std::max(extent.nodes, all.size());
    for (int node = 0; node < all.size(); ++node) {
      // A node's first rank has the most lanes.
      const int lanes = all.served(all.members(node).at(0)).size();
      extent.lanes = std::max(extent.lanes, lanes);
      extent.inboxes = std::max<int>(extent.inboxes, lanes * all.members(node).size());
    }
  }
  return extent;
}

}  // namespace jax_ep
