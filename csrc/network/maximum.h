// The maximum of one integer over any group. Across nodes it is one tile with no tokens, whose
// preamble is the value. It is also a barrier: no rank gets the result until all have arrived.
#pragma once

#include "csrc/network/call.h"
#include "csrc/ops/all_reduce.h"

namespace jax_ep {

// Makes the call, and gives thread 0 the maximum in `result`. `on_entry()` runs once the call may
// begin, before it signals a peer. Returns false on a fault.
template <class OnEntry>
JAX_EP_DEVICE bool find_maximum(const Comm& comm, const MaxCall& call, int32_t& result,
                                OnEntry on_entry) {
  if (!Transport::is_available() || !comm.layout.spans_nodes()) {
    return run_max(comm, call, result, on_entry);
  }
  const int32_t value = call.value ? *call.value : 0;
  const auto start = [&] {
    on_entry();
    return true;
  };
  const auto send = [&](const Strip& strip) {
    const auto is_filled = [&](int link) { return strip.leads_to_forwarder(link); };
    block_for(strip.channel.topology().links, [&](int link) {
      if (is_filled(link)) *strip.preamble(strip.outbox(link)) = value;
    });
    return post_messages(strip, is_filled);
  };
  const auto receive = [&](const Strip& strip) {
    if (!wait_for_inboxes_of_node(strip)) return false;
    result = largest_of_ranks(strip.channel, value,
                              [&](int rank) { return *strip.preamble(strip.inbox_of(rank)); });
    return true;
  };
  NetworkCall network(comm, 0, call.fingerprint, call.strips, 0, nullptr, nullptr);
  return network.run(start, send, receive);
}

JAX_EP_DEVICE void run_all_reduce_max(const Comm& comm, const MaxCall& call) {
  int32_t result = kNoResult;
  find_maximum(comm, call, result, [] {});
  if (Block::thread() == 0) *call.result = result;
}

}  // namespace jax_ep
