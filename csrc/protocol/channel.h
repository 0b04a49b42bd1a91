// A channel: one block's part in a call, and the addresses that it uses. It talks only to the
// channel of the same index on the other ranks. docs/protocol.md explains the protocol.
#pragma once

#include "csrc/common/control.h"
#include "csrc/protocol/block.h"
#include "csrc/transport/transport.h"

namespace jax_ep {

// Every thread of the block makes its own copy. Steps are numbered from 0 within the call.
class Channel {
 public:
  JAX_EP_DEVICE Channel(const Comm& comm, int index, uint64_t fingerprint)
      : comm_(comm),
        index_(index),
        fingerprint_(fingerprint),
        rank_(topology().rank),
        calls_before_(counters().calls),
        steps_before_(counters().steps) {}

  JAX_EP_DEVICE const Comm& comm() const { return comm_; }
  JAX_EP_DEVICE Control& control() const { return *comm_.control; }
  JAX_EP_DEVICE ChannelCounters& counters() const { return control().counters[index_]; }
  JAX_EP_DEVICE const Topology& topology() const { return control().epoch.topology; }
  JAX_EP_DEVICE const Layout& layout() const { return comm_.layout; }
  JAX_EP_DEVICE int index() const { return index_; }
  JAX_EP_DEVICE int rank() const { return rank_; }
  JAX_EP_DEVICE uint64_t fingerprint() const { return fingerprint_; }
  JAX_EP_DEVICE bool spans_nodes() const { return Transport::is_available() && layout().lag(); }

  JAX_EP_DEVICE uint32_t calls_before() const { return calls_before_; }
  JAX_EP_DEVICE uint64_t steps_before() const { return steps_before_; }
  // Selects this call's copy of the areas that are double-buffered.
  JAX_EP_DEVICE int parity() const { return calls_before_ % 2; }
  // Returns the value that signals `step`. It counts all steps so far, so flags need no reset.
  JAX_EP_DEVICE uint64_t flag_value(int step) const { return steps_before_ + step + 1; }

  JAX_EP_DEVICE Route route(int rank) const { return topology().routes[rank]; }
  JAX_EP_DEVICE std::byte* own() const { return route(rank_).buffer; }
  JAX_EP_DEVICE std::byte* slot(std::byte* buffer, int step) const {
    return layout().slot(buffer, index_, steps_before_ + step);
  }
  JAX_EP_DEVICE Handshake* handshake(std::byte* buffer, int from) const {
    return layout().handshake(buffer, index_, from, parity());
  }
  // Returns the area for the router weights of one source, which the node's ranks pull.
  JAX_EP_DEVICE float* weights(std::byte* buffer, int source) const {
    return scalars(buffer, source);
  }
  // Returns the area for the gradients of one source's weights, which the node's ranks push.
  JAX_EP_DEVICE float* weight_grads(std::byte* buffer, int source) const {
    return scalars(buffer, layout().extent.sources + source);
  }
  // Returns the area in which the gradients of this rank's weights arrive from the node at
  // `distance`.
  JAX_EP_DEVICE float* weight_grads_from(int distance) const {
    return scalars(own(), 2 * layout().extent.sources + distance - 1);
  }

 private:
  JAX_EP_DEVICE float* scalars(std::byte* buffer, int area) const {
    return layout().scalars(buffer, index_, parity(), area);
  }

  const Comm& comm_;
  const int index_;
  const uint64_t fingerprint_;
  const int rank_;
  const uint32_t calls_before_;
  const uint64_t steps_before_;
};

}  // namespace jax_ep
