// The maximum of one integer over a group. It is one scatter step on channel 0, and so also a
// barrier: no rank gets the result until all have arrived.
#pragma once

#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/scatter.h"

namespace jax_ep {

// Gives thread 0 the group's maximum in `result`. Returns false on a fault.
JAX_EP_DEVICE bool exchange_max(Channel& channel, int32_t value, int32_t& result) {
  // The value is the header of a tile with no tokens.
  Tiling tiling{{1, 0}};
  tiling.tokens = tiling.passes = 1;
  const ChannelTokens none(channel.layout(), 0, 0);
  const auto stage = [&](const ScatterStep& step) {
    step.write_header(0, 1, [&](int) { return value; });
  };
  return scatter_tiles(channel, none, tiling, stage, [&](const ScatterStep& step) {
    int32_t largest = max(value, kNoResult);
    block_for(channel.layout().ranks, [&](int rank) {
      if (rank == channel.rank() || channel.route(rank).is_excluded()) return;
      largest = max<int32_t>(largest, *step.source(rank).words());
    });
    result = Block::reduce_max(largest);
  });
}

JAX_EP_DEVICE void run_max(const Comm& comm, const MaxCall& call) {
  Channel channel(comm, 0, call.fingerprint);
  int32_t result = kNoResult;
  run_call(channel, nullptr, [&] { return exchange_max(channel, *call.value, result); });
  if (Block::thread() == 0) *call.result = result;
}

}  // namespace jax_ep
