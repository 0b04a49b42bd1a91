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

  // Lists the rank at the other end of each of the links of `rank`.
  std::vector<int> linked_ranks(int rank) const {
    std::vector<int> ranks = source_ranks(rank);
    for (int distance = 1; distance < size(); ++distance) {
      const int other = forwarder(rank, (of(rank) + distance) % size());
      if (forwarder(other, of(rank)) != rank) ranks.push_back(other);
    }
    return ranks;
  }

  int most_links() const {
    size_t most = 1;
    for (const std::vector<int>& ranks : members_) {
      for (const int rank : ranks) most = std::max(most, linked_ranks(rank).size());
    }
    return most - 1;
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
  sources = all.source_ranks(rank).size();
  most_sources = ceil_div(all.ranks(), node_size);
  most_links = all.most_links();
  excluded = node_of.size() - all.ranks();

  std::fill_n(routes, node_of.size(), Route{nullptr, static_cast<int16_t>(rank), 0, -1, 0});
  std::fill_n(source_table, most_sources * node_size, -1);
  for (int i = 0; i < node_size; ++i) {
    const int via = all.members(home)[(local + i) % node_size];
    const std::vector<int> ranks = all.source_ranks(via);
    for (size_t source = 0; source < ranks.size(); ++source) {
      source_table[source * node_size + i] = ranks[source];
      Route& route = routes[ranks[source]];
      route.via = via;
      route.source_index = source;
      route.distance = (all.of(ranks[source]) - home + nodes) % nodes;
      route.local = all.local(via);
    }
  }

  for (int node = 0; node < nodes; ++node) {
    const std::vector<int>& members = all.members(node);
    const int first = node == home ? local : all.local(all.forwarder(rank, node));
    for (size_t i = 0; i < members.size(); ++i) seats[members[(first + i) % members.size()]] = i;
  }

  forwarder_links[0] = 0;
  const std::vector<int> linked = all.linked_ranks(rank);
  links = linked.size();
  for (int i = 1; i < links; ++i) {
    const std::vector<int> theirs = all.linked_ranks(linked[i]);
    link[i].rank = linked[i];
    link[i].index_there = std::find(theirs.begin(), theirs.end(), rank) - theirs.begin();
    link[i].is_forwarder = all.forwarder(rank, all.of(linked[i])) == linked[i];
    if (link[i].is_forwarder) forwarder_links[routes[linked[i]].distance] = i;
  }
}

Extent Extent::of(const std::vector<std::vector<int>>& groups) {
  Extent extent;
  for (const std::vector<int>& node_of : groups) {
    const Nodes all(node_of);
    extent.nodes = std::max(extent.nodes, all.size());
    extent.links = std::max(extent.links, all.most_links());
    for (int node = 0; node < all.size(); ++node) {
      const int size = all.members(node).size(), remote = all.ranks() - size;
      const int sources = ceil_div(remote, ceil_div(size, 2));
      extent.node_size = std::max(extent.node_size, size);
      extent.sources = std::max(extent.sources, 1 + sources);
      extent.links_after_exclusion =
          std::max(extent.links_after_exclusion, std::min(remote, sources + all.size() - 1));
    }
  }
  return extent;
}

}  // namespace jax_ep
