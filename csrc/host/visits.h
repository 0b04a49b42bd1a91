// Finds, for the host's movers, the rows that a token has on this rank.
#pragma once

#include "csrc/host/team.h"
#include "csrc/step.h"

namespace jax_ep::host {

// Calls `use(choice, row, weight)` for each row here of the tile's token `i` of rank `source`.
template <class Call, class Use>
void for_each_row(const Call& call, const Step<Team>& step, int source, int i, Use use) {
  const Routing& routing = call.routing;
  const int32_t* rows = routing.row_of + routing.choice(source, step.token(i));
  const float* weights = step.weights(source, i, routing.top_k);
  for (int k = 0; k < routing.top_k; ++k) {
    if (routing.is_row(rows[k])) use(k, int64_t{rows[k]}, call.weighted ? weights[k] : 1.0f);
  }
}

}  // namespace jax_ep::host
