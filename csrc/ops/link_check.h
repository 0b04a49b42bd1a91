// Tests each link with kernels before `init` trusts it. A copy by the host would not do: with the
// IOMMU or ACS on, a GPU can report peer access and serve copies while it loses a kernel's stores.
//
// Every rank first runs `send_link_checks`. Once the hosts know that all have, every rank runs
// `verify_link_checks`. So a healthy link is never waited for, and a slow process cannot be
// mistaken for a broken link.
#pragma once

#include "csrc/common/calls.h"
#include "csrc/protocol/loops.h"
#include "csrc/protocol/stats.h"

namespace jax_ep {

JAX_EP_DEVICE LinkCheck& link_check(const Channel& channel, std::byte* buffer, int from) {
  return *channel.layout().link_check(buffer, channel.index(), from);
}

// Returns the word that `rank` sends. It is never zero, so it differs from an untouched buffer.
JAX_EP_DEVICE uint64_t link_pattern(const Channel& channel, int rank) {
  return (uint64_t{1} + rank * kMaxChannels + channel.index()) * 0x9e3779b97f4a7c15;
}

// Sends to every rank, because an exclusion can make any remote rank this rank's forwarder.
JAX_EP_DEVICE void send_link_checks(const Channel& channel) {
  const int rank = channel.rank();
  LinkCheck& own = link_check(channel, channel.own(), rank);
  if (Block::thread() == 0) own.data = link_pattern(channel, rank);
  // This barrier orders that write before the releases below, so that the peers can pull it.
  Block::sync();
  block_for(channel.layout().ranks, [&](int peer) {
    if (peer == rank || channel.route(peer).distance != 0) return;
    LinkCheck& theirs = link_check(channel, channel.route(peer).buffer, rank);
    theirs.data = link_pattern(channel, rank);
    // This release pairs with the acquire in `verify_link`.
    Atomics::store_release(&theirs.signal, 1);
  });
  if (!channel.spans_nodes()) return;
  const auto put = [&](int peer) {
    const int to = channel.route(peer).distance > 0 ? peer : Put::kNowhere;
    return Put{to, &own.data, &own.data, sizeof(own.data), &own.signal, 1};
  };
  Transport::put_all(channel.control(), channel.index(), channel.layout().ranks, put);
  block_for(channel.layout().ranks, [&](int peer) {
    if (put(peer).to != Put::kNowhere) count_network_bytes(channel, sizeof(own.data));
  });
}

JAX_EP_DEVICE LinkFault verify_link(const Channel& channel, int peer, uint64_t start_ns,
                                    uint64_t timeout_ns) {
  const Route route = channel.route(peer);
  const bool is_remote = route.distance > 0;
  LinkCheck& received = link_check(channel, channel.own(), peer);
  const auto has_signal = [&] {
    return is_remote ? Transport::peek_signal(&received.signal) != 0
                     : Atomics::load_acquire(&received.signal) != 0;
  };
  for (uint32_t polls = 0; !has_signal(); Timer::back_off(++polls)) {
    if (Timer::since(start_ns) > timeout_ns) return LinkFault::kNoSignal;
  }
  if (is_remote) Transport::acquire_signal(&received.signal);
  const uint64_t pattern = link_pattern(channel, peer);
  if (received.data != pattern) return LinkFault::kBadWrite;
  const bool can_pull = is_remote || link_check(channel, route.buffer, peer).data == pattern;
  return can_pull ? LinkFault::kNone : LinkFault::kBadRead;
}

JAX_EP_DEVICE void verify_link_checks(const Channel& channel, uint64_t timeout_ns) {
  const uint64_t start = Timer::now_ns();
  block_for(channel.layout().ranks, [&](int peer) {
    if (peer == channel.rank() || channel.route(peer).is_excluded()) return;
    const LinkFault fault = verify_link(channel, peer, start, timeout_ns);
    if (fault != LinkFault::kNone) channel.control().host->links[peer] = fault;
  });
}

JAX_EP_DEVICE void run_link_check(const Comm& comm, int index, const LinkCheckCall& call) {
  const Channel channel(comm, index, 0);
  Block::sync();
  call.verifies ? verify_link_checks(channel, call.timeout_ns) : send_link_checks(channel);
}

}  // namespace jax_ep
