// Finds the rows that a token has on this rank, in one node.
#pragma once

#include "csrc/protocol/step.h"

namespace jax_ep::host {

// Calls `use(token)` for each token of the range.
template <class Use>
void for_each_token(TokenRange range, Use use) {
  for (int index = 0; index < range.size(); ++index) use(range.at(index));
}

inline const int32_t* rows_of(const Routing& routing, const Step& step, TokenOfRank token) {
  return routing.row_of + routing.choice(token.source, step.token(token.i));
}

// Returns the token's first choice that has a row on this rank, or -1.
inline int first_choice(const Routing& routing, const Step& step, TokenOfRank token) {
  for (int k = 0; k < routing.top_k; ++k) {
    if (routing.is_row(rows_of(routing, step, token)[k])) return k;
  }
  return -1;
}

// Calls `use(choice, row, weight)`.
template <class Call, class SomeStep, class Use>
void for_each_row(const Call& call, const SomeStep& step, TokenOfRank token, Use use) {
  const int32_t* rows = rows_of(call.routing, step, token);
  for (int k = 0; k < call.routing.top_k; ++k) {
    if (!call.routing.is_row(rows[k])) continue;
    use(k, int64_t{rows[k]}, call.weighted ? weights_of(call, step, token.source, token.i)[k] : 1);
  }
}

}  // namespace jax_ep::host
