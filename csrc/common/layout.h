// Where things lie in the buffer that a rank shares with its group. docs/protocol.md has the map.
// Every rank of a group has the same layout, and no flag's address depends on the shapes of a call.
#pragma once

#include "csrc/common/topology.h"

namespace jax_ep {

// The most tokens in one step. A section's header gives each token's place in one byte, and 0 there
// means that the token is absent.
constexpr int kTileTokens = 255;
constexpr int64_t kAlignment = 256;
constexpr int64_t kHeaderBytes = kAlignment;
constexpr int kMaxSlots = 6;

// The flags that a rank of the same node writes for one channel. The arrays are indexed by the
// call's parity.
struct alignas(64) Signal {
  uint64_t step;  // How many steps the rank has signalled. It only grows.
  uint64_t fingerprint[2];
  // If a rank that the sender forwards for is in another call, these hold that call's fingerprint,
  // and that rank plus 1.
  uint64_t mismatched_call[2];
  uint32_t mismatched_rank[2];
};

// The first message of every call between nodes.
struct alignas(16) Handshake {
  uint64_t fingerprint;
  int32_t value;  // The rank's operand, if the call is a maximum.
};

// What one rank writes to another when `init` checks their link; see ops/link_check.h.
struct LinkCheck {
  uint64_t data, signal;
};

// The kinds of message between nodes. Tiles go once a step, and the others at most once a call.
enum MessageKind : int { kHandshake, kPlan, kWeights, kWeightGradients, kTile };

// The network may reorder messages, so all that can be in flight together have separate signal
// words. A word holds 1 + the step of the last message that arrived on it.
struct SignalWords {
  uint64_t once[kTile][2];
  uint64_t tile[kMaxSlots];
};

// One channel's signals from and to one rank of another node.
struct MessageSignals {
  SignalWords arrived;
  SignalWords sent;  // What that rank's `arrived` will hold once our puts have landed.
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

  // A slot is one step's space in a channel's ring buffer. It is divided into sections, each a
  // header and then rows; ops/dispatch.h and ops/combine.h say how.
  int64_t section_bytes, slot_bytes;
  // These are the sizes of one copy of an area.
  int64_t plan_bytes, small_plan_bytes, scalars_bytes;
  // These are the areas' offsets. The buffer begins with a random word, by which peers check that
  // they have mapped the right memory.
  int64_t link_checks_at, signals_at, handshakes_at, message_signals_at, plans_at, small_plans_at,
      scalars_at, rings_at;
  int64_t total_bytes;

  static Layout make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes,
                     const Extent& extent, bool recovers);

  // How many steps lie between sending a step and forwarding it, which gives its puts time to
  // arrive. protocol/pipeline.h derives the number of slots from this.
  JAX_EP_HOST_DEVICE int lag() const { return extent.nodes > 1; }
  JAX_EP_HOST_DEVICE int slots() const { return 4 + 2 * lag(); }
  JAX_EP_HOST_DEVICE int slot_of(uint64_t step) const {
    return static_cast<int>(lag() ? step % kMaxSlots : step % 4);
  }
  JAX_EP_HOST_DEVICE int scalar_areas() const { return 2 * extent.sources + extent.nodes - 1; }

  JAX_EP_HOST_DEVICE LinkCheck* link_check(std::byte* buffer, int channel, int from) const {
    return reinterpret_cast<LinkCheck*>(buffer + link_checks_at) + channel * ranks + from;
  }
  JAX_EP_HOST_DEVICE Signal* signal(std::byte* buffer, int channel, int from) const {
    return reinterpret_cast<Signal*>(buffer + signals_at) + channel * ranks + from;
  }
  JAX_EP_HOST_DEVICE Handshake* handshake(std::byte* buffer, int channel, int from,
                                          int parity) const {
    return reinterpret_cast<Handshake*>(buffer + handshakes_at) + 2 * (channel * ranks + from) +
           parity;
  }
  JAX_EP_HOST_DEVICE MessageSignals* message_signals(std::byte* buffer, int channel,
                                                     int from) const {
    return reinterpret_cast<MessageSignals*>(buffer + message_signals_at) + channel * ranks + from;
  }
  // Returns the area for the keys and counts of one source's large plan.
  JAX_EP_HOST_DEVICE std::byte* plan(std::byte* buffer, int parity, int source) const {
    return buffer + plans_at + (2 * source + parity) * plan_bytes;
  }
  // Returns the area for the keys and counts of one channel of a source's small plan.
  JAX_EP_HOST_DEVICE std::byte* small_plan(std::byte* buffer, int channel, int parity,
                                           int source) const {
    const int index = (2 * channel + parity) * extent.sources + source;
    return buffer + small_plans_at + index * small_plan_bytes;
  }
  // Returns an area with a float for each choice of the channel's tokens. `Channel` names the
  // areas.
  JAX_EP_HOST_DEVICE float* scalars(std::byte* buffer, int channel, int parity, int area) const {
    const int index = (2 * channel + parity) * scalar_areas() + area;
    return reinterpret_cast<float*>(buffer + scalars_at + index * scalars_bytes);
  }
  JAX_EP_HOST_DEVICE std::byte* slot(std::byte* buffer, int channel, uint64_t step) const {
    return buffer + rings_at + (channel * slots() + slot_of(step)) * slot_bytes;
  }
};

}  // namespace jax_ep
