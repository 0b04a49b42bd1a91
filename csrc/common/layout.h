// Where things lie in the buffer that a rank shares with its group. docs/protocol.md has the map.
// Every rank of a group has the same layout, and no flag's address depends on the shapes of a call.
#pragma once

#include "csrc/common/topology.h"

namespace jax_ep {

constexpr int64_t kAlignment = 256;
// The slots of a channel's two ring buffers. docs/protocol.md says why so many are enough.
constexpr int kNodeSlots = 4, kLinkSlots = 3;

// The words that one rank writes to another for one channel; see protocol/signals.h.
struct alignas(32) Flags {
  uint64_t step;        // From a rank of the same node.
  uint64_t message[2];  // From the other end of a link, for its even and its odd messages.
  uint64_t mismatch;    // The sender's `Control::mismatch`, if it refuses the call.
};

// What one rank writes to another when `init` checks their link; see ops/link_check.h.
struct LinkCheck {
  uint64_t data, signal;
};

JAX_EP_HOST_DEVICE int count_pieces(int tokens, int top_k) {
  return ceil_div(tokens * top_k, kPiece);
}

struct Layout {
  int ranks;
  int channels;
  int max_tokens;
  int max_top_k;
  Extent extent;
  bool recovers;  // Every call begins with recovery/entry_barrier.h.

  // A slot is one step's space in a ring buffer. Each call divides a slot of the node's ring in its
  // own way. A slot of the links' ring has an inbox and an outbox for each link.
  int64_t slot_bytes, link_slot_bytes;
  // These are the sizes of one copy of an area.
  int64_t plan_bytes, weight_grads_bytes;
  // These are the areas' offsets. The buffer begins with a random word, by which peers check that
  // they have mapped the right memory.
  int64_t link_checks_at, flags_at, plans_at, weight_grads_at, rings_at, link_rings_at;
  int64_t total_bytes;

  // Across nodes the layout may have fewer than `channels`, so that its messages are large.
  static Layout make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes,
                     const Extent& extent, bool recovers);

  // Returns the size of an inbox or an outbox, if a rank has at most so many links.
  int64_t section_bytes(int links) const {
    return link_slot_bytes / (2 * max(links, 1)) / kAlignment * kAlignment;
  }
  JAX_EP_HOST_DEVICE int weight_grad_areas() const { return extent.sources + extent.nodes - 1; }

  JAX_EP_HOST_DEVICE LinkCheck* link_check(std::byte* buffer, int channel, int from) const {
    return reinterpret_cast<LinkCheck*>(buffer + link_checks_at) + channel * ranks + from;
  }
  JAX_EP_HOST_DEVICE Flags* flags(std::byte* buffer, int channel, int from) const {
    return reinterpret_cast<Flags*>(buffer + flags_at) + channel * ranks + from;
  }
  // Returns the area for the keys and counts of one source's large plan.
  JAX_EP_HOST_DEVICE std::byte* plan(std::byte* buffer, int parity, int source) const {
    return buffer + plans_at + (2 * source + parity) * plan_bytes;
  }
  // Returns an area with a float for each choice of the channel's tokens; see ops/weight_grads.h.
  JAX_EP_HOST_DEVICE float* weight_grads(std::byte* buffer, int channel, int parity,
                                         int area) const {
    const int index = (2 * channel + parity) * weight_grad_areas() + area;
    return reinterpret_cast<float*>(buffer + weight_grads_at + index * weight_grads_bytes);
  }
  // These two give a slot's offset in the buffer.
  JAX_EP_HOST_DEVICE int64_t slot_at(int channel, int slot) const {
    return rings_at + (channel * kNodeSlots + slot) * slot_bytes;
  }
  JAX_EP_HOST_DEVICE int64_t link_slot_at(int channel, int slot) const {
    return link_rings_at + (channel * kLinkSlots + slot) * link_slot_bytes;
  }
};

}  // namespace jax_ep
