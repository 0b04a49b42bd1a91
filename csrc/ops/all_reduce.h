// The maximum of one integer over a group in one node. It is one scatter step on channel 0, and so
// also a barrier: no rank gets the result until all have arrived.
#pragma once

#include "csrc/protocol/call_guard.h"
#include "csrc/protocol/scatter.h"

namespace jax_ep {

// Returns to thread 0 the maximum of this rank's value and `value_of(rank)` of every other.
template <class ValueOf>
JAX_EP_DEVICE int32_t largest_of_ranks(const Channel& channel, int32_t own, ValueOf value_of) {
  int32_t largest = max(own, kNoResult);
  block_for(channel.layout().ranks, [&](int rank) {
    if (rank == channel.rank() || channel.route(rank).is_excluded()) return;
    largest = max<int32_t>(largest, value_of(rank));
  });
  return Block::reduce_max(largest);
}

// Gives thread 0 the group's maximum in `result`. Returns false on a fault.
JAX_EP_DEVICE bool exchange_max(Channel& channel, int32_t value, int32_t& result) {
  // The value is the header of a tile with no tokens.
  Tiling tiling{{}, {1, 0}};
  tiling.tokens = tiling.passes = 1;
  const ChannelTokens none(channel.layout(), 0, 0);
  const auto stage = [&](const ScatterStep& step) {
    step.write_header(0, 1, [&](int) { return value; });
  };
  return scatter_tiles(channel, none, tiling, stage, [&](const ScatterStep& step) {
    result = largest_of_ranks(channel, value, [&](int rank) { return *step.source(rank).words(); });
  });
}

// Makes the call, and gives thread 0 the maximum in `result`. `on_entry()` runs once the call may
// begin, before it signals a peer. Returns false on a fault.
template <class OnEntry>
JAX_EP_DEVICE bool run_max(const Comm& comm, const MaxCall& call, int32_t& result,
                           OnEntry on_entry) {
  Channel channel(comm, 0, call.fingerprint);
  return run_call(channel, nullptr, [&] {
    on_entry();
    return exchange_max(channel, call.value ? *call.value : 0, result);
  });
}

}  // namespace jax_ep
