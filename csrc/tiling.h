// How a call's tokens are dealt to the channels, and cut into tiles that fit a slot.
#pragma once

#include "csrc/layout.h"

namespace jax_ep {

// The tokens of one channel: every `channels`-th, so that runs of like tokens spread evenly.
struct Share {
  int channel, channels, size;

  JAX_EP_ANYWHERE Share(const Layout& layout, int channel, int tokens)
      : channel(channel),
        channels(layout.channels),
        size((tokens - channel + channels - 1) / channels) {}

  JAX_EP_ANYWHERE int token(int index) const { return index * channels + channel; }
};

// What one step moves: some columns of some tokens of a share, for every rank.
struct Tile {
  int first, tokens;
  int64_t column;  // In elements, like `width` and `pitch`.
  int width;
  int pitch;  // From one token to the next in a slot.
};

class Tiling {
 public:
  // `room` is the bytes that a tile may take. A row wider than that is cut into several tiles.
  JAX_EP_ANYWHERE Tiling(int share, int64_t width, int element_bytes, int64_t room, int most_tokens)
      : share_(share), width_(width) {
    const int64_t fits = lesser(room, kMostBytes) / element_bytes;
    pitch_ = static_cast<int>(greater<int64_t>(1, lesser(width, fits)));
    tokens_ = lesser(static_cast<int>(fits) / pitch_, most_tokens);
    passes_ = static_cast<int>(greater<int64_t>(1, ceil_div<int64_t>(width, pitch_)));
  }

  // At least one, so that an empty call still meets its peers.
  JAX_EP_ANYWHERE int size() const { return greater(1, ceil_div(share_, tokens_)) * passes_; }

  JAX_EP_ANYWHERE Tile operator[](int index) const {
    const int first = index / passes_ * tokens_;
    const int64_t column = int64_t{index % passes_} * pitch_;
    return {first, lesser(tokens_, share_ - first), column,
            static_cast<int>(lesser<int64_t>(pitch_, width_ - column)), pitch_};
  }

  // Keeps every index within a tile in 32 bits.
  static constexpr int64_t kMostBytes = 1 << 28;

 private:
  int share_, tokens_, pitch_, passes_;
  int64_t width_;
};

// Bytes for rows in `sections` sections of a slot, laid end to end. A multiple of kAlignment.
JAX_EP_ANYWHERE int64_t room_in(const Layout& layout, int sections) {
  return layout.ranks == 1 ? Tiling::kMostBytes : sections * (layout.section_bytes - kTileTokens);
}

}  // namespace jax_ep
