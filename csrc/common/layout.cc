#include "csrc/common/layout.h"

#include <algorithm>
#include <cmath>

#include "csrc/common/tiling.h"

namespace jax_ep {
namespace {

// These are the budgets for the whole buffer in one node, and for the rings across nodes. A buffer
// takes more only if a step could otherwise not hold a single token.
constexpr int64_t kNodeBufferBytes = 244 << 20, kNetworkRingBytes = 790 << 20;
// A ring may always take this much. That is all for a rank with no peers, which only casts in it.
constexpr int64_t kSmallRingBytes = 32 << 20;
// A larger slot would save no time, because its signal already costs little beside its rows.
constexpr int64_t kLargestSlotBytes = 2 << 20;

// A NIC needs messages of about this mean size to reach its bandwidth.
constexpr int64_t kMeanMessageBytes = 76 << 10;
// Between few nodes, sections are larger than that needs, because fewer steps then save time.
constexpr int64_t kUsualSectionBytes = 256 << 10;

// Each channel sends a message on each link in each step. So a group of many nodes gets fewer
// channels, but not so few that they could not keep up with the NIC.
constexpr int kMessagesInAStep = 128, kEnoughChannels = 16, kFewestChannels = 8;

int64_t aligned(int64_t bytes) { return round_up(bytes, kAlignment); }

// The sizes of the rings, for one choice of the number of channels.
class Rings {
 public:
  Rings(const Layout& layout, int64_t row_bytes)
      : layout_(layout), extent_(layout.extent), row_bytes_(round_up<int64_t>(row_bytes, 16)) {}

  // The room for one message. Under uniform routing, only some of a tile's tokens go to each node,
  // and the tile must be large enough that those make a large message.
  int64_t wanted_section_bytes() const {
    const double share = 1 - std::pow(1 - 1.0 / extent_.nodes, layout_.max_top_k);
    const int64_t large = std::max<int64_t>(kUsualSectionBytes, kMeanMessageBytes / share);
    return std::min(large, section_of(tile_tokens()));
  }

  // Exclusions can add links, and each must still have room for a token.
  int64_t link_slot_bytes(int64_t section_bytes) const {
    return 2 * std::max(extent_.links * aligned(section_bytes),
                        extent_.links_after_exclusion * section_of(1));
  }

  // Takes up to `affordable`. That is cut to what the largest call can use, which is a section for
  // every rank of the group.
  int64_t slot_bytes(int64_t affordable) const {
    const int64_t useful = layout_.ranks * section_of(tile_tokens());
    const int inboxes = std::min(layout_.max_top_k, extent_.node_size);
    const int64_t least = std::max({section_of(1), inboxes * row_bytes_ + marks_bytes(),
                                    extent_.node_size * kSmallestRowBytes + marks_bytes()});
    return aligned(std::max(least, std::min({useful, affordable, kLargestSlotBytes})));
  }

 private:
  int tile_tokens() const {
    const int share = ceil_div(layout_.max_tokens, layout_.channels), top_k = layout_.max_top_k;
    // In a direct combine across nodes, a section must hold a row for each of a token's choices.
    const bool needs_more = extent_.nodes > 1 && layout_.max_tokens <= kFewTokens &&
                            top_k * row_bytes_ <= kDirectNetworkBytes;
    return std::min(std::max(share, needs_more ? top_k : 1), kTileTokens);
  }
  int64_t marks_bytes() const { return kRowAlignment + sizeof(Mark) * extent_.node_size; }
  // Returns the bytes that so many tokens take with the largest header.
  int64_t section_of(int tokens) const {
    const int64_t header = kLargestHeader.bytes(tokens, layout_.max_top_k) + kRowAlignment;
    return aligned(header + std::max(tokens * row_bytes_, kSmallestRowBytes));
  }

  const Layout& layout_;
  const Extent& extent_;
  const int64_t row_bytes_;
};

// The ring gets what the other areas leave of the budget.
void size_ring_in_one_node(Layout& layout, int64_t row_bytes) {
  const int64_t left = layout.ranks > 1 ? kNodeBufferBytes - layout.rings_at : 0;
  const int64_t budget = std::max(left, kSmallRingBytes);
  layout.slot_bytes = Rings(layout, row_bytes).slot_bytes(budget / layout.channels / kNodeSlots);
}

// Gives up channels, and only then the size of a message, until the rings fit their budget.
void size_rings_across_nodes(Layout& layout, int64_t row_bytes) {
  const int links = layout.extent.links;
  layout.channels = std::min(layout.channels, std::max(kEnoughChannels, kMessagesInAStep / links));
  const Rings rings(layout, row_bytes);
  for (;; --layout.channels) {
    layout.slot_bytes = rings.slot_bytes(kLargestSlotBytes);
    const int64_t left = kNetworkRingBytes / layout.channels - kNodeSlots * layout.slot_bytes;
    const int64_t affordable = std::max<int64_t>(0, left / (2 * kLinkSlots * links));
    const int64_t wanted = rings.wanted_section_bytes();
    layout.link_slot_bytes = rings.link_slot_bytes(std::min(wanted, affordable));
    if (wanted <= affordable || layout.channels <= kFewestChannels) return;
  }
}

}  // namespace

Layout Layout::make(int ranks, int channels, int max_tokens, int max_top_k, int64_t row_bytes,
                    const Extent& extent, bool recovers) {
  Layout layout{ranks, channels, max_tokens, max_top_k, extent, recovers && ranks > 1};
  if (extent.nodes > 1) size_rings_across_nodes(layout, row_bytes);
  channels = layout.channels;

  const int64_t pieces = count_pieces(max_tokens, max_top_k);
  const int64_t share = ceil_div(max_tokens, channels), pairs = channels * ranks;
  layout.plan_bytes =
      aligned(pieces * (kPiece * sizeof(uint32_t) + (kMaxExperts + 1) * sizeof(uint16_t)));
  layout.weight_grads_bytes = aligned(share * max_top_k * sizeof(float));

  layout.link_checks_at = kAlignment;
  layout.flags_at = layout.link_checks_at + aligned(pairs * sizeof(LinkCheck));
  layout.plans_at = layout.flags_at + aligned(pairs * sizeof(Flags));
  layout.weight_grads_at = layout.plans_at + 2 * extent.sources * layout.plan_bytes;
  layout.rings_at = layout.weight_grads_at +
                    2 * channels * layout.weight_grad_areas() * layout.weight_grads_bytes;
  if (extent.nodes == 1) size_ring_in_one_node(layout, row_bytes);
  layout.link_rings_at = layout.rings_at + channels * kNodeSlots * layout.slot_bytes;
  layout.total_bytes = layout.link_rings_at + channels * kLinkSlots * layout.link_slot_bytes;
  return layout;
}

}  // namespace jax_ep
