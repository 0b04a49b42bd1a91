#include "benchmarks/emulator/routing.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

namespace emulator {
namespace {

using Ids = std::vector<int32_t>;

// Returns one rank's [T, K] ids.
Ids draw(const Case& c, std::mt19937& random) {
  const int in_node = c.experts / c.nodes();
  std::vector<int> nodes(c.nodes());
  std::iota(nodes.begin(), nodes.end(), 0);
  const int choosable = c.routing == "four-nodes" ? std::min(4, c.nodes()) : c.nodes();
  Ids ids;
  for (int token = 0; token < c.tokens; ++token) {
    for (int i = 0; i < choosable; ++i) std::swap(nodes[i], nodes[i + random() % (c.nodes() - i)]);
    const size_t first = ids.size();
    while (ids.size() < first + c.top_k) {
      const int node = nodes[random() % choosable], expert = random() % in_node;
      if (c.routing == "hot" && expert >= c.local_experts() && random() % 3 != 0) continue;
      const int id = node * in_node + expert;
      if (std::find(ids.begin() + first, ids.end(), id) == ids.end()) ids.push_back(id);
    }
  }
  return ids;
}

// Counts the tokens that a rank of node 0 sends to other nodes.
int count_crossings(const Case& c, const Ids& ids) {
  std::set<std::pair<int, int>> crossings;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const int node = ids[i] / (c.experts / c.nodes())) crossings.emplace(i / c.top_k, node);
  }
  return crossings.size();
}

}  // namespace

Ids choose_experts(const Case& c) {
  std::mt19937 random(1);
  std::vector<Ids> drawn(std::max(c.real, c.node_size));
  for (Ids& ids : drawn) ids = draw(c, random);
  // A node waits for its busiest NIC, so that is the one that a single real rank gets.
  if (c.real == 1) {
    drawn[0] = *std::max_element(drawn.begin(), drawn.end(), [&](const Ids& a, const Ids& b) {
      return count_crossings(c, a) < count_crossings(c, b);
    });
  }
  Ids all;
  for (int rank = 0; rank < c.ranks; ++rank) {
    const int shift = rank - rank % c.real;
    for (const int id : drawn[rank % c.real]) {
      const int to = id / c.local_experts();
      const int node = (to / c.node_size + shift / c.node_size) % c.nodes();
      const int moved = node * c.node_size + (to + shift) % c.node_size;
      all.push_back(moved * c.local_experts() + id % c.local_experts());
    }
  }
  return all;
}

}  // namespace emulator
