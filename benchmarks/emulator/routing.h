// The case that is emulated, and the expert ids of all its ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

struct Case {
  int ranks = 256, tokens = 128;
  // "uniform"; "four-nodes", where each token chooses within four nodes, as DeepSeek's do; or
  // "hot", where the first rank of each node is three times as likely as another.
  std::string routing = "uniform";
  std::string costs = "likely";
  int node_size = 8;
  int real = 1;  // The ranks that run: 1, a whole node, or all.
  int sms = 32;
  int hidden = 7168, experts = 256, top_k = 8;
  int repeats = 5;
  int nic_parts = 1;  // A rank gets only one of so many parts of its NIC's bandwidth.

  int nodes() const { return ranks / node_size; }
  int local_experts() const { return experts / ranks; }
};

// Returns [R, T, K] ids. A rank that does not run has those of the real rank that stands for it,
// moved on by as many nodes, and by as many ranks within each node, as lie between the two.
std::vector<int32_t> choose_experts(const Case& c);

}  // namespace emulator
