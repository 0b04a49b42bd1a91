// How a call's tokens are dealt to the channels, and cut into tiles that fit a section.
//
// A section holds one rank's tile. Its header has some words for the whole call, then arrays with a
// word for each choice, and then a byte for each token. The tokens' rows follow.
#pragma once

#include "csrc/common/fp8.h"
#include "csrc/common/layout.h"

namespace jax_ep {

// The most tokens in a tile with rows. A token's byte in the header gives the place of its row,
// counted from 1, or is 0 if the token is absent.
constexpr int kTileTokens = 255;
constexpr int kRowAlignment = 128;
// A row can be cut down to this, which holds the largest block of FP8 with its scales, or as many
// float32 values as a vector has bytes.
constexpr int64_t kSmallestRowBytes = 512;

// With a mark, a rank says where it has pushed its sum for a token; see ops/partial_sums.h.
using Mark = uint16_t;

struct Header {
  int words;   // For the whole call.
  int arrays;  // Each has a word for each choice.

  JAX_EP_HOST_DEVICE constexpr int bytes(int tokens, int top_k) const {
    return 4 * (words + arrays * tokens * top_k) + tokens;
  }
};
// This is a small plan's counts, keys and router weights, with the weights of its dispatch.
constexpr Header kLargestHeader{kSmallExperts / 2 + 1, 3};

// A channel takes every `channels`-th token, so that a run of similar tokens is spread evenly. A
// channel with no token takes no part in the call. Channel 0 always has a token, so if ranks are in
// different calls, at least that channel notices.
//
// If there are several channels for each token, each may take one of `slices` parts of its columns.
struct ChannelTokens {
  int channel, channels, size;
  int slice = 0;

  JAX_EP_HOST_DEVICE ChannelTokens(const Layout& layout, int index, int tokens, int slices = 1)
      : channel(index), channels(layout.channels) {
    if (slices > 1) {
      channel = divide_small(index, slices).quotient;
      slice = index - channel * slices;
    }
    size = divide(tokens - channel + channels - 1, channels).quotient;
  }

  JAX_EP_HOST_DEVICE int token(int index) const { return index * channels + channel; }
  // Returns the index of the channel's `i`-th choice in a [T, K] array.
  JAX_EP_HOST_DEVICE int choice(int i, int top_k) const {
    const auto [index, k] = divide(i, top_k);
    return token(index) * top_k + k;
  }
};

// A tile is some columns of some of a channel's tokens. It is the same for every rank.
struct Tile {
  int first, tokens;
  int64_t column;  // In elements, like `width`.
  int width;
  int bytes;      // What one token's row takes in a section, rounded up to whole vectors.
  int places_at;  // The offset in a section of the tokens' bytes.

  JAX_EP_HOST_DEVICE int rows_at() const {
    return (places_at + tokens + kRowAlignment - 1) & -kRowAlignment;
  }
};

// The tiling is the same for every channel, so the host works it out before the launch.
struct Tiling {
  Header header;
  int top_k;
  int tokens;  // The most in a tile, but for the limit that `within` applies.
  // A row that is too wide for a section is cut into several tiles, which are its passes.
  int passes, columns, last_columns, bytes, last_bytes;
  // In a direct call this equals `passes`, and each channel takes only one of them.
  int slices = 1;
  // In a direct dispatch, ranks push their tiles into sections of this size.
  int pushed_bytes;

  // Returns how many tokens a section of that size can hold.
  JAX_EP_HOST_DEVICE int tokens_in(int64_t section_bytes) const {
    const int room = min<int64_t>(section_bytes, kLargestSection) - header.bytes(0, top_k);
    return divide(room - kRowAlignment, bytes + 4 * header.arrays * top_k + 1).quotient;
  }

  // Returns this tiling, with tiles that fit a message. The room for one depends on the epoch.
  JAX_EP_HOST_DEVICE Tiling within(int64_t section_bytes) const {
    Tiling smaller = *this;
    smaller.tokens = min(tokens, tokens_in(section_bytes));
    return smaller;
  }

  // Returns the channel's number of tiles. If it has no tokens, its tiles are empty.
  JAX_EP_HOST_DEVICE int size(const ChannelTokens& own) const {
    return own.size <= tokens ? passes : divide(own.size + tokens - 1, tokens).quotient * passes;
  }

  JAX_EP_HOST_DEVICE Tile tile(const ChannelTokens& own, int index) const {
    const int run = passes == 1 ? index : divide(index, passes).quotient;
    return tile(run * tokens, min(tokens, own.size - run * tokens), index - run * passes);
  }

  // Returns the channel's only tile in a direct call.
  JAX_EP_HOST_DEVICE Tile direct_tile(const ChannelTokens& own) const {
    return tile(0, own.size, own.slice);
  }

  JAX_EP_HOST_DEVICE Tile tile(int first, int count, int pass) const {
    const bool is_last = pass == passes - 1;
    return {first,
            count,
            int64_t{pass} * columns,
            is_last ? last_columns : columns,
            is_last ? last_bytes : bytes,
            header.bytes(count, top_k) - count};
  }

  // This limit keeps every index within a tile in 32 bits.
  static constexpr int64_t kLargestSection = 1 << 28;
};

}  // namespace jax_ep
