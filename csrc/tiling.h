// How a call's tokens are dealt to the channels, and cut into tiles that fit a slot.
#pragma once

#include "csrc/layout.h"

namespace jax_ep {

// The tokens of one channel: every `channels`-th, so that runs of like tokens spread evenly. A
// channel with none sits the call out. Channel 0 always has some, and so sees every disagreement.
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
  JAX_EP_ANYWHERE Tiling(int share, int64_t width, int element_bytes, int64_t room)
      : share_(share), width_(width) {
    const int64_t fits = lesser(room, kMostBytes) / element_bytes;
    pitch_ = static_cast<int>(lesser(width, fits));
    tokens_ = lesser(static_cast<int>(fits) / pitch_, kTileTokens);
    passes_ = static_cast<int>(ceil_div<int64_t>(width, pitch_));
  }

  JAX_EP_ANYWHERE int size() const { return ceil_div(share_, tokens_) * passes_; }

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

// The room for a tile is a multiple of kAlignment. A rank that is alone has no ring to fit.

JAX_EP_ANYWHERE int64_t combine_room(const Layout& layout) {
  return layout.ranks == 1 ? Tiling::kMostBytes : layout.section_bytes - kTileTokens;
}

// A dispatch has the whole slot, but stages little enough at a time that it is still in the L2
// cache when the peers read it.
JAX_EP_ANYWHERE int64_t dispatch_room(const Layout& layout) {
  constexpr int64_t kStagedBytes = 128 << 10;
  return layout.ranks == 1 ? Tiling::kMostBytes : lesser(layout.slot_bytes(), kStagedBytes);
}

}  // namespace jax_ep
