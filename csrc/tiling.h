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
  int64_t column;  // In elements, like `width`.
  int width;
  int bytes;  // Of one token.
};

class Tiling {
 public:
  // A tile fits a section of `section_bytes`, so a row wider than that is cut into several tiles. A
  // rank that is alone has sections of no bytes, and nothing to fit.
  JAX_EP_ANYWHERE Tiling(int share, int64_t width, int element_bytes, int64_t section_bytes)
      : share_(share), element_bytes_(element_bytes), width_(width) {
    const int64_t room = section_bytes == 0 ? kMostBytes : section_bytes - kHeaderBytes;
    const int64_t fits = lesser(room, kMostBytes) / element_bytes;
    columns_ = static_cast<int>(lesser(width, fits));
    tokens_ = lesser(static_cast<int>(fits) / columns_, kTileTokens);
    passes_ = static_cast<int>(ceil_div<int64_t>(width, columns_));
  }

  JAX_EP_ANYWHERE int size() const { return ceil_div(share_, tokens_) * passes_; }

  JAX_EP_ANYWHERE Tile operator[](int index) const {
    const int first = index / passes_ * tokens_;
    const int64_t column = int64_t{index % passes_} * columns_;
    const int width = static_cast<int>(lesser<int64_t>(columns_, width_ - column));
    return {first, lesser(tokens_, share_ - first), column, width, width * element_bytes_};
  }

 private:
  // Keeps every index within a tile in 32 bits.
  static constexpr int64_t kMostBytes = 1 << 28;

  int share_, element_bytes_, tokens_, columns_, passes_;
  int64_t width_;
};

}  // namespace jax_ep
