// What a rank sends between nodes, worked out from the tiles of its calls.
#pragma once

#include <vector>

#include "csrc/common/calls.h"

namespace jax_ep {

struct Traffic {
  const char* call;
  int64_t messages;  // Of the rank with the most links.
  double bytes;      // On average, if the routing is uniform.
};

// Returns the traffic of the calls that `moe` makes for `max_tokens` bfloat16 tokens of that width.
std::vector<Traffic> count_traffic(const Layout& layout, int experts, int64_t hidden);

}  // namespace jax_ep
