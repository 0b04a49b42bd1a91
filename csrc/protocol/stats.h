// The counts that `jax_ep.stats` and the benchmark report. One thread calls each function.
#pragma once

#include "csrc/protocol/channel.h"

namespace jax_ep {

JAX_EP_DEVICE void count_wait(const Channel& channel, int peer, uint64_t start_ns) {
  if (channel.index() != 0 || peer == channel.rank()) return;
  Atomics::add(&channel.control().stats.waited_ns[peer], Timer::since(start_ns));
}

// Counts a token or a sum that passes through the buffer of the rank `via`.
JAX_EP_DEVICE void count_peer_bytes(const Channel& channel, int via, int bytes) {
  if (via != channel.rank()) Atomics::add(&channel.counters().peer_bytes, bytes);
}

JAX_EP_DEVICE void count_network_bytes(const Channel& channel, int64_t bytes) {
  Atomics::add(&channel.counters().network_bytes, bytes);
}

}  // namespace jax_ep
