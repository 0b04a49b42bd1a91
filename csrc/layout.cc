#include "csrc/layout.h"

#include <algorithm>

namespace jax_ep {
namespace {

// The rings of a small job fit in this many bytes, if one token a step does.
constexpr int64_t kSmallRingBytes = 32 << 20;

// Tokens that a section holds. More make fewer steps, and so less waiting, but take more memory.
int64_t section_tokens(int ranks, int channels, int max_tokens, int64_t row_bytes) {
  const int64_t budget = std::max(kSmallRingBytes, 2 * max_tokens * row_bytes);
  const int64_t affordable = budget / (row_bytes * ranks * kSlots * channels);
  const int64_t useful = std::min(ceil_div(max_tokens, channels), kTileTokens);
  return std::max<int64_t>(1, std::min(affordable, useful));
}

}  // namespace

Layout Layout::make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes) {
  const auto aligned = [](int64_t bytes) { return round_up(bytes, kAlignment); };
  const int64_t pieces = count_pieces(max_tokens, max_top_k);
  const int64_t share = ceil_div(max_tokens, channels);
  const int64_t rows = section_tokens(ranks, channels, max_tokens, row_bytes);

  Layout layout{ranks, channels, max_tokens, max_top_k};
  // A rank that is alone moves rows straight between XLA's arrays.
  layout.section_bytes = ranks == 1 ? 0 : kTileTokens + aligned(rows * row_bytes);
  layout.routes_bytes = aligned(pieces * kPiece * sizeof(uint32_t));
  layout.counts_bytes = aligned(pieces * (kMaxExperts + 1) * sizeof(uint16_t));
  layout.scalars_bytes = aligned(share * max_top_k * sizeof(float));

  layout.signals_at = kAlignment;
  layout.routes_at = layout.signals_at + aligned(channels * ranks * sizeof(Signal));
  layout.counts_at = layout.routes_at + 2 * layout.routes_bytes;
  layout.scalars_at = layout.counts_at + 2 * layout.counts_bytes;
  layout.rings_at = layout.scalars_at + 3 * channels * layout.scalars_bytes;
  layout.total_bytes = layout.rings_at + channels * kSlots * layout.slot_bytes();
  return layout;
}

}  // namespace jax_ep
