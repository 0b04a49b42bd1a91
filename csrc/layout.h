// Where things lie in the buffer that a rank shares with its group. docs/protocol.md has the map.
// Every rank of a group has the same layout, and no address depends on the shapes of a call.
#pragma once

#include "csrc/portable.h"

namespace jax_ep {

constexpr int kMaxRanks = 1024;
constexpr int kMaxExperts = 8192;
constexpr int kMaxTopK = 256;
constexpr int kMaxTokens = 1 << 22;
constexpr int kMaxChannels = 256;
// Of (experts + ranks) * pieces, so that planning can index its counts in 32 bits.
constexpr int kMaxCounts = 1 << 30;

// Slots in a channel's ring. `pipeline` in channel.h shows why four are enough.
constexpr int kSlots = 4;
// Choices that planning numbers as one unit.
constexpr int kPiece = 1024;
// The most tokens in one step. A section opens with one byte for each.
constexpr int kTileTokens = 256;
constexpr int64_t kAlignment = 256;

// What one peer tells one channel of this rank.
struct alignas(32) Signal {
  uint64_t step;            // Steps that the peer has filled. It only grows.
  uint64_t fingerprint[2];  // The peer's call, by the parity of the channel's call count.
};

JAX_EP_ANYWHERE int count_pieces(int tokens, int top_k) { return ceil_div(tokens * top_k, kPiece); }

struct Layout {
  int ranks;
  int channels;
  int max_tokens;
  int max_top_k;

  // A slot is one section for each rank; a section is kTileTokens flag bytes, then rows.
  int64_t section_bytes;
  // Bytes of one copy of an area.
  int64_t routes_bytes, counts_bytes, scalars_bytes;
  // Offsets of the areas. The first kAlignment bytes hold the word that probes a mapping.
  int64_t signals_at, routes_at, counts_at, scalars_at, rings_at;
  int64_t total_bytes;

  static Layout make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes);

  JAX_EP_ANYWHERE int64_t slot_bytes() const { return section_bytes * ranks; }

  JAX_EP_ANYWHERE Signal* signal(std::byte* buffer, int channel, int from) const {
    return reinterpret_cast<Signal*>(buffer + signals_at) + channel * ranks + from;
  }
  // [T * K]: each choice's expert, and its place among that expert's choices in its piece.
  JAX_EP_ANYWHERE uint32_t* routes(std::byte* buffer, int parity) const {
    return reinterpret_cast<uint32_t*>(buffer + routes_at + parity * routes_bytes);
  }
  // [E + 1, pieces]: choices of each expert in each piece. Row E counts the invalid ids.
  JAX_EP_ANYWHERE uint16_t* counts(std::byte* buffer, int parity) const {
    return reinterpret_cast<uint16_t*>(buffer + counts_at + parity * counts_bytes);
  }
  // [the channel's tokens, K]: router weights, for peers to read.
  JAX_EP_ANYWHERE float* weights(std::byte* buffer, int channel, int parity) const {
    return reinterpret_cast<float*>(buffer + scalars_at + (3 * channel + parity) * scalars_bytes);
  }
  // [the channel's tokens, K]: gradients of those weights, for peers to write.
  JAX_EP_ANYWHERE float* dots(std::byte* buffer, int channel) const {
    return weights(buffer, channel, 2);
  }
  JAX_EP_ANYWHERE std::byte* slot(std::byte* buffer, int channel, uint64_t step) const {
    return buffer + rings_at + (channel * kSlots + static_cast<int>(step % kSlots)) * slot_bytes();
  }
};

}  // namespace jax_ep
