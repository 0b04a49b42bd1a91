#include "csrc/common/layout.h"

#include <algorithm>

namespace jax_ep {
namespace {

// The ring buffers may always take this many bytes. They take more if the batch is large, or if
// they could not otherwise hold one token in each step.
constexpr int64_t kSmallRingBytes = 32 << 20;
// Across nodes they may take more, as a step costs far more and the heap grows by 512 MiB anyway.
constexpr int64_t kSmallNetworkRingBytes = 224 << 20;
// A message between nodes gains no bandwidth from being larger than this.
constexpr int64_t kMessageBytes = 256 << 10;
// A section must hold the largest block of FP8, with its scales.
constexpr int64_t kMinSectionBytes = 512;

// Returns how many tokens a section holds. More tokens mean fewer steps and larger messages, but
// take more memory.
int64_t section_tokens(const Layout& layout, int sections, int64_t row_bytes) {
  // The rings' budget, as a multiple of one rank's tokens. A rank with no peers uses its rings only
  // to cast to FP8, so it gets the least.
  const int64_t batches = layout.lag() ? 11 : layout.ranks > 1 ? 2 : 0;
  const int64_t least = layout.lag() ? kSmallNetworkRingBytes : kSmallRingBytes;
  const int64_t budget = std::max(least, batches * layout.max_tokens * row_bytes);
  const int64_t affordable = budget / (row_bytes * sections * layout.slots() * layout.channels);
  int64_t useful = std::min(ceil_div(layout.max_tokens, layout.channels), kTileTokens);
  if (layout.lag()) useful = std::min(useful, kMessageBytes / row_bytes);
  return std::max<int64_t>(1, std::min(affordable, useful));
}

}  // namespace

Layout Layout::make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes,
                    const Extent& extent, bool recovers) {
  const auto aligned = [](int64_t bytes) { return round_up(bytes, kAlignment); };
  const int64_t pieces = count_pieces(max_tokens, max_top_k);
  const int64_t share = ceil_div(max_tokens, channels), pairs = channels * ranks;
  const int sections = (extent.nodes - 1) + extent.inboxes;

  Layout layout{ranks, channels, max_tokens, max_top_k, extent, recovers && ranks > 1};
  const int64_t rows = section_tokens(layout, sections, row_bytes);
  layout.section_bytes = kHeaderBytes + aligned(std::max(rows * row_bytes, kMinSectionBytes));
  layout.slot_bytes = sections * layout.section_bytes;
  layout.plan_bytes =
      aligned(pieces * (kPiece * sizeof(uint32_t) + (kMaxExperts + 1) * sizeof(uint16_t)));
  const int64_t small_share = std::min<int64_t>(share * max_top_k, kPiece / channels + max_top_k);
  layout.small_plan_bytes =
      aligned(small_share * sizeof(uint32_t) + (kSmallExperts + 1) * sizeof(uint16_t));
  layout.scalars_bytes = aligned(share * max_top_k * sizeof(float));

  layout.link_checks_at = kAlignment;
  layout.signals_at = layout.link_checks_at + aligned(pairs * sizeof(LinkCheck));
  layout.handshakes_at = layout.signals_at + aligned(pairs * sizeof(Signal));
  layout.message_signals_at = layout.handshakes_at + aligned(2 * pairs * sizeof(Handshake));
  layout.plans_at =
      layout.message_signals_at + layout.lag() * aligned(pairs * sizeof(MessageSignals));
  layout.small_plans_at = layout.plans_at + 2 * extent.sources * layout.plan_bytes;
  layout.scalars_at =
      layout.small_plans_at + 2 * channels * extent.sources * layout.small_plan_bytes;
  layout.rings_at = layout.scalars_at + 2 * channels * layout.scalar_areas() * layout.scalars_bytes;
  layout.total_bytes = layout.rings_at + channels * layout.slots() * layout.slot_bytes;
  return layout;
}

}  // namespace jax_ep
