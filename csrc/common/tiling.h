// How a call's tokens are dealt to the channels, and cut into tiles that fit a slot.
#pragma once

#include "csrc/common/fp8.h"
#include "csrc/common/layout.h"

namespace jax_ep {

// A channel takes every `channels`-th token, so that a run of similar tokens is spread evenly. A
// channel with no token takes no part in the call. Channel 0 always has a token, so if ranks are in
// different calls, at least that channel notices.
struct ChannelTokens {
  int channel, channels, size;

  JAX_EP_HOST_DEVICE ChannelTokens(const Layout& layout, int channel, int tokens)
      : channel(channel),
        channels(layout.channels),
        size((tokens - channel + channels - 1) / channels) {}

  JAX_EP_HOST_DEVICE int token(int index) const { return index * channels + channel; }
  // Returns the index of the channel's `i`-th choice in a [T, K] array.
  JAX_EP_HOST_DEVICE int choice(int i, int top_k) const {
    return token(i / top_k) * top_k + i % top_k;
  }
};

// One step moves a tile: some columns of some of a channel's tokens, for every rank.
struct Tile {
  int first, tokens;
  int64_t column;  // In elements, like `width`.
  int width;
  int bytes;  // What one token takes in a section, rounded up to whole vectors.
};

// The tiling is the same for every channel, so the host works it out before the launch.
class Tiling {
 public:
  Tiling() = default;

  // A tile must fit a section of `section_bytes`, so a wider row is cut into several tiles. Pass 0
  // for a call that uses no sections.
  Tiling(int64_t width, int element_bytes, Fp8 fp8, int64_t section_bytes)
      : section_bytes_(section_bytes) {
    const auto bytes = [&](int columns) {
      const int bare =
          fp8.block ? Fp8::scales_at(columns) + fp8.scales_bytes(columns) : columns * element_bytes;
      return round_up(bare, kVectorBytes);
    };
    const int room = section_bytes ? min(section_bytes - kHeaderBytes, kMaxBytes) : kMaxBytes;
    // A row is never cut inside a vector, or inside a block of FP8.
    const int unit = fp8.block ? Fp8::kMaxBlock : kVectorBytes;
    const bool fits = width <= room && bytes(width) <= room;
    columns_ = fits ? width : room / bytes(unit) * unit;
    passes_ = ceil_div<int64_t>(width, columns_);
    last_columns_ = width - int64_t{passes_ - 1} * columns_;
    bytes_ = bytes(columns_);
    last_bytes_ = bytes(last_columns_);
    tokens_ = min(room / bytes_, kTileTokens);
  }

  JAX_EP_HOST_DEVICE int64_t section_bytes() const { return section_bytes_; }

  // Returns the channel's number of tiles. If it has no tokens, its tiles are empty.
  JAX_EP_HOST_DEVICE int size(const ChannelTokens& tokens) const {
    return tokens.size <= tokens_ ? passes_ : ceil_div(tokens.size, tokens_) * passes_;
  }

  JAX_EP_HOST_DEVICE Tile tile(const ChannelTokens& tokens, int index) const {
    const int run = passes_ == 1 ? index : index / passes_, pass = index - run * passes_;
    const bool is_last = pass == passes_ - 1;
    return {run * tokens_, min(tokens_, tokens.size - run * tokens_), int64_t{pass} * columns_,
            is_last ? last_columns_ : columns_, is_last ? last_bytes_ : bytes_};
  }

 private:
  // This limit keeps every index within a tile in 32 bits.
  static constexpr int64_t kMaxBytes = 1 << 28;

  int64_t section_bytes_;
  int tokens_, passes_, columns_, last_columns_, bytes_, last_bytes_;
};

}  // namespace jax_ep
