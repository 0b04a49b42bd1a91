// Finds the rows that a token has on this rank.
#pragma once

#include <algorithm>

#include "csrc/host/block.h"
#include "csrc/protocol/step.h"

namespace jax_ep::host {

// The tile's token `i` of rank `source`.
struct WorkItem {
  int source, i;
};

inline const int32_t* rows_of(const Routing& routing, const Step& step, WorkItem item) {
  return routing.row_of + routing.choice(item.source, step.token(item.i));
}

inline bool has_rows(const Routing& routing, const Step& step, WorkItem item) {
  const int32_t* rows = rows_of(routing, step, item);
  return std::any_of(rows, rows + routing.top_k, [&](int32_t row) { return routing.is_row(row); });
}

// Calls `use(choice, row, weight)`.
template <class Call, class Use>
void for_each_row(const Call& call, const Step& step, WorkItem item, Use use) {
  const int32_t* rows = rows_of(call.routing, step, item);
  for (int k = 0; k < call.routing.top_k; ++k) {
    if (!call.routing.is_row(rows[k])) continue;
    use(k, int64_t{rows[k]}, call.weighted ? step.weights(call, item.source, item.i)[k] : 1.0f);
  }
}

}  // namespace jax_ep::host
