// Chooses the tiles and the strips of each call across nodes.

#include "csrc/common/calls.h"

namespace jax_ep {
namespace {

// A call takes this many tiles if it can, so that the work on its first and last is short.
constexpr int kUsualTiles = 4;
// A tile must keep the NIC busy for about as long as a block takes to pass through its phases.
constexpr int kLeastTileBytes = 512 << 10;
// A strip has so many choices at most, so that its rows from all ranks are nearly always one batch.
constexpr int kStripChoices = 160;
// A block with no token still takes part in a dispatch if there may be so many rows for it to zero.
constexpr int kRowsPerBlock = 32;
// A combine returns its rows one by one only if a rank's T * K rows have at most this many bytes. A
// NIC of 400 Gb/s sends those in 10 microseconds, which is less than the crossing that is saved.
constexpr int64_t kRowByRowBytes = 512 << 10;

int stride_of(int bytes) { return round_up(bytes, kSectorBytes); }

// Returns how many tokens a message can hold in every epoch.
int least_tokens(const Layout& layout, const Strips& strips) {
  return strips.tokens_in(layout.least_section_bytes());
}

// Chooses `tokens` and `records`. A strip can have `most` tokens, and a block keeps its records
// for `tables` messages at once.
void choose_tiles(Strips& strips, const Layout& layout, const Routing& routing, int most,
                  int tables) {
  const int share = ceil_div(routing.tokens, strips.blocks);
  const double token_bytes = layout.crossings(routing.top_k) * strips.stride;
  const int busy = min<double>(kLeastTileBytes / (token_bytes * strips.blocks) + 1, share);
  int strip = min(max(ceil_div(share, kUsualTiles), busy), most);
  if (!strips.has_pairs) {
    strip = min(strip, kMostRecords / tables * kRecordUnits / strips.units);
  }
  for (;; strip /= 2) {
    strips.tokens = strip * strips.blocks;
    strips.records = strips.has_pairs ? 1 : ceil_div(strip * strips.units, kRecordUnits);
    if (strip == 1 || least_tokens(layout, strips) > 0) break;
  }
  // Tiles of one size keep the NIC and the blocks equally busy throughout.
  const int fit = strips.tokens_in(layout.section_bytes(layout.extent.links));
  strips.tokens = ceil_div(routing.tokens, ceil_div(routing.tokens, fit));
}

Strips begin_strips(const Layout& layout, int wanted_blocks) {
  Strips strips{min(layout.channels, wanted_blocks), /*tokens=*/1, /*units=*/1, /*records=*/1};
  return strips;
}

int trailer_bytes(const DispatchCall& call, const PlanCall* plan) {
  const int weights = call.weighted + (plan && plan->weights);
  return call.routing.top_k * ((plan ? sizeof(Key) : 0) + weights * sizeof(float));
}

Strips begin_strips(const Layout& layout, const DispatchCall& call, const PlanCall* plan) {
  const Routing& routing = call.routing;
  const bool fills_rows = plan || (call.leaves > 0 && call.has_rows());
  Strips strips =
      begin_strips(layout, max(routing.tokens, fills_rows ? routing.capacity / kRowsPerBlock : 0));
  strips.plans = plan != nullptr;
  if (plan) strips.preamble_bytes = 4 * layout.extent.node_size * routing.local_experts;
  return strips;
}

// Returns the room for one row in a message of every epoch.
int row_room(const Layout& layout, const Strips& strips) {
  const int64_t room = min(layout.least_section_bytes(), Tiling::kLargestSection);
  return (room - strips.rows_at(0)) / kSectorBytes * kSectorBytes;
}

// Returns how many tokens of a strip a slot has room for, if each takes `rows_bytes`, and `units`
// pairs for each rank.
int tokens_in_slot(const Layout& layout, int units, int64_t rows_bytes) {
  const int64_t room = min(layout.slot_bytes, Tiling::kLargestSection * 4) - layout.mail_bytes(0);
  return room / (layout.mail_bytes(units) - layout.mail_bytes(0) + rows_bytes);
}

int rows_in_slot(const Layout& layout, const CombineCall& call) {
  if (call.is_row_by_row) return layout.extent.sources * call.routing.top_k;
  return layout.sums_of_a_token(call.shares_choices ? kMaxRanks : call.routing.top_k);
}

}  // namespace

Passes passes_across_nodes(const Layout& layout, const DispatchCall& call, const PlanCall* plan) {
  const int room = row_room(layout, begin_strips(layout, call, plan));
  Passes passes;
  passes.cut(call.width, size_of(call.element), call.fp8,
             room - stride_of(trailer_bytes(call, plan)));
  return passes;
}

Strips strips_of(const Layout& layout, const DispatchCall& call, const PlanCall* plan,
                 Tile columns) {
  const int top_k = call.routing.top_k;
  Strips strips = begin_strips(layout, call, plan);
  strips.columns = columns;
  strips.keys_at = columns.bytes;
  strips.plan_weights_at = strips.keys_at + (plan ? top_k * sizeof(Key) : 0);
  strips.weights_at = strips.plan_weights_at + (plan && plan->weights ? top_k * sizeof(float) : 0);
  strips.stride = stride_of(columns.bytes + trailer_bytes(call, plan));
  const int choices = call.leaves > 0 ? kStripChoices : kBatchRows;
  choose_tiles(strips, layout, call.routing, max(1, choices / top_k), layout.ranks);
  return strips;
}

Strips strips_of_weight_grads(const Layout& layout, const Routing& routing) {
  Strips strips = begin_strips(layout, routing.tokens);
  strips.has_pairs = true;
  strips.units = routing.top_k;
  strips.stride = sizeof(Pair);
  choose_tiles(strips, layout, routing, min(tokens_in_slot(layout, routing.top_k, 0), kPiece), 1);
  return strips;
}

Strips strips_of_maximum() { return {1, 1, 1, /*records=*/0, sizeof(int32_t), kSectorBytes}; }

bool can_go_row_by_row(const Layout& layout, CombineCall call) {
  const int top_k = call.routing.top_k;
  const int64_t bytes = round_up<int64_t>(call.width * size_of(call.element), kSectorBytes);
  if (!call.gathers_weights || call.fp8.block || call.routing.tokens > kFewTokens) return false;
  if (call.routing.tokens * top_k * bytes > kRowByRowBytes || top_k > kRecordUnits) return false;
  call.is_row_by_row = true;
  return top_k * bytes <= row_room(layout, begin_strips(layout, call.routing.tokens)) &&
         tokens_in_slot(layout, top_k, rows_in_slot(layout, call) * bytes) > 0;
}

Passes passes_across_nodes(const Layout& layout, const CombineCall& call) {
  const int units = call.is_row_by_row ? call.routing.top_k : 1;
  int64_t room = row_room(layout, begin_strips(layout, call.routing.tokens));
  if (const int rows = rows_in_slot(layout, call)) {
    const int64_t slot_bytes = min(layout.slot_bytes, Tiling::kLargestSection * 4);
    room = min(room, (slot_bytes - layout.mail_bytes(units)) / rows / kSectorBytes * kSectorBytes);
  }
  Passes passes;
  passes.cut(call.width, size_of(call.wire), call.fp8, room);
  return passes;
}

Strips strips_of(const Layout& layout, const CombineCall& call, Tile columns) {
  const Extent& extent = layout.extent;
  const int top_k = call.routing.top_k;
  Strips strips = begin_strips(layout, call.routing.tokens);
  strips.columns = columns;
  strips.stride = stride_of(columns.bytes);
  if (call.is_row_by_row) strips.units = top_k;
  // A token has at most so many terms at its forwarder, or at its owner.
  const int terms = max(top_k + extent.node_size, extent.nodes + 1);
  const int most = min(
      max(1, min(kStripChoices / top_k, kBatchRows / terms)),
      tokens_in_slot(layout, strips.units, int64_t{rows_in_slot(layout, call)} * strips.stride));
  choose_tiles(strips, layout, call.routing, most, max(extent.sources, extent.nodes));
  return strips;
}

}  // namespace jax_ep
