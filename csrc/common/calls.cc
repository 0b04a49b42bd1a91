#include "csrc/common/calls.h"

namespace jax_ep {
namespace {

// A step of a dispatch stages about this much, so that it is still in the L2 cache when it is read.
constexpr int64_t kStagedBytes = 128 << 10;
// A rank pushes its tokens if a channel has at most this many bytes of them.
constexpr int64_t kPushedBytes = 128 << 10;

// A call of few tokens is flagged if a rank's T * K rows have at most this many bytes. The flags
// then take NVLink less time than the round trip that they save.
constexpr int64_t kFlaggedBytes = 512 << 10;
// A warp polls each row, so a channel must also have at most this many bytes of tokens.
constexpr int kFlaggedShareBytes = 2 << 10;
// Channels may share the columns of a call of at most so many tokens.
constexpr int kMostSlicedTokens = 64;
// A combine whose weights would have to go first is direct up to so many tokens and bytes of their
// T * K rows. Beyond that, its further bytes would take NVLink longer than the weights do.
constexpr int kMostDirectTokens = 64;
constexpr int64_t kMostDirectBytes = 4 << 20;

// Returns the tiling of a scatter. With a `width` of 0, it moves only headers.
Tiling scatter_tiling(const Layout& layout, const Routing& routing, Header header,
                      int64_t width = 0, int element_bytes = 1, Fp8 fp8 = {}) {
  Tiling tiling{{}, header, routing.top_k};
  const bool uses_slots = layout.ranks > 1 || fp8.block;
  const int slot_bytes = min(uses_slots ? layout.slot_bytes : INT64_MAX, Tiling::kLargestSection);
  const int room = slot_bytes - header.bytes(0, routing.top_k) - kRowAlignment;
  const int array_bytes = 4 * header.arrays * routing.top_k;
  tiling.cut(width, element_bytes, fp8, room - array_bytes);
  tiling.tokens = min(room / max(1, tiling.bytes + array_bytes), width ? kTileTokens : INT16_MAX);
  if (uses_slots && width) {
    tiling.tokens = min<int64_t>(tiling.tokens, max<int64_t>(1, kStagedBytes / tiling.bytes));
  }
  return tiling;
}

// Of a direct call's tilings for which `fits` holds, this finds the one that gives a channel the
// fewest bytes, with no more slices than those of `wanted_bytes` would make. Returns false if
// there is none.
template <class Fits>
bool choose_slices(Tiling& best, const Layout& layout, const Routing& routing, Header header,
                   int64_t width, int element_bytes, Fp8 fp8, int wanted_bytes, Fits fits) {
  Tiling whole{{}, header, routing.top_k};
  whole.cut(width, element_bytes, fp8, Tiling::kLargestSection);
  if (whole.passes > 1) return false;
  const auto load = [](const Tiling& tiling) { return int64_t{tiling.tokens} * tiling.bytes; };
  bool has_one = false;
  for (const int most : {1, layout.channels / routing.tokens, 2, 4}) {
    if (most > 1 && (routing.tokens > kMostSlicedTokens || most > layout.channels)) continue;
    Tiling tiling = whole;
    tiling.slice(width, element_bytes, fp8, min(most, max(1, ceil_div(whole.bytes, wanted_bytes))));
    tiling.slices = tiling.passes;
    tiling.tokens = ceil_div(routing.tokens, layout.channels / tiling.slices);
    const int64_t choices = int64_t{tiling.tokens} * routing.top_k;
    if (choices > kDirectOwnChoices || choices * layout.ranks > kDirectChoices) continue;
    // More tokens give a channel more to plan, so they must save it a sixth of its bytes.
    const int sixths = has_one && tiling.tokens > best.tokens ? 5 : 6;
    if ((has_one && 6 * load(tiling) > sixths * load(best)) || !fits(tiling)) continue;
    best = tiling;
    has_one = true;
  }
  return has_one;
}

int64_t bytes_of_all_choices(const Routing& routing, const Tiling& tiling) {
  return int64_t{routing.tokens} * routing.top_k * tiling.all_bytes();
}

// `step_bytes` is what the call's step takes of a slot.
bool can_be_flagged(const Layout& layout, const Routing& routing, const Tiling& tiling,
                    int64_t step_bytes) {
  return routing.tokens <= kFewTokens && bytes_of_all_choices(routing, tiling) <= kFlaggedBytes &&
         tiling.tokens * tiling.bytes <= kFlaggedShareBytes &&
         step_bytes <= min(layout.slot_bytes, layout.flagged_bytes / 2);
}

Header header_of(const PlanCall& plan) {
  if (!plan.channels) return {};
  return {plan.experts, count_key_words(plan) + (plan.routing.weight_of != nullptr)};
}

// A dispatch's own weights come after the arrays of its plan.
Header header_of(const DispatchCall& call, const PlanCall& small) {
  const Header of_plan = header_of(small);
  return {of_plan.words, of_plan.arrays + call.weighted};
}

// A push saves a round trip of the link, but writes each token several times, and needs a section
// for each rank. So it is for calls that are small enough to be one step.
bool try_direct(const Layout& layout, DispatchCall& call, const PlanCall& small, int wanted_bytes) {
  if (call.wants_weight_grads) return false;
  Header header = header_of(call, small);
  // A rank gets the counts for its own experts only.
  if (small.channels) header.words = ceil_div(call.routing.local_experts, 2);
  const auto section_of = [](const Tiling& tiling) {
    return tiling.tile(0, tiling.tokens, 0).rows_at + int64_t{tiling.tokens} * tiling.bytes;
  };
  const int64_t share = min(layout.slot_bytes, Tiling::kLargestSection) / layout.ranks;
  const int room = share / kRowAlignment * kRowAlignment;
  const auto fits = [&](const Tiling& tiling) {
    return tiling.tokens <= kDirectShare && tiling.tokens * layout.ranks <= kDirectTokens &&
           int64_t{tiling.tokens} * tiling.bytes <= kPushedBytes && section_of(tiling) <= room;
  };
  Tiling& tiling = call.tiling;
  if (!choose_slices(tiling, layout, call.routing, header, call.width, size_of(call.element),
                     call.fp8, wanted_bytes, fits)) {
    return false;
  }
  tiling.pushed_bytes = room;

  // With flags, the header has a mark for each token, and the sections lie close together.
  Tiling flagged = tiling;
  flagged.header.words += tiling.tokens;
  flagged.pushed_bytes = align_rows(section_of(flagged));
  flagged.is_flagged = true;
  if ((call.element == Element::kByte || call.quantize) &&
      can_be_flagged(layout, call.routing, tiling, int64_t{layout.ranks} * flagged.pushed_bytes)) {
    tiling = flagged;
  }
  return true;
}

bool try_direct(const Layout& layout, CombineCall& call, int wanted_bytes) {
  const Routing& routing = call.routing;
  const int most_tokens = call.gathers_weights ? kMostDirectTokens : kFewTokens;
  if (routing.tokens > most_tokens) return false;
  if (call.fp8.block || call.shares_choices) return false;
  const auto step_bytes = [&](const Tiling& tiling) {
    const int choices = tiling.tokens * routing.top_k;
    return align_rows(layout.extent.node_size * direct_marks_bytes(choices)) +
           int64_t{choices} * tiling.bytes;
  };
  const auto fits = [&](const Tiling& tiling) {
    // A rank that is alone reads its rows in place, and puts nothing in a slot.
    return layout.ranks == 1 ||
           step_bytes(tiling) <= min(layout.slot_bytes, Tiling::kLargestSection);
  };
  Tiling& tiling = call.tiling;
  if (!choose_slices(tiling, layout, routing, {}, call.width, size_of(call.element), {},
                     wanted_bytes, fits)) {
    return false;
  }
  tiling.is_flagged = call.width * size_of(call.element) % kVectorBytes == 0 &&
                      can_be_flagged(layout, routing, tiling, step_bytes(tiling));
  return routing.tokens <= kFewTokens || bytes_of_all_choices(routing, tiling) <= kMostDirectBytes;
}

// A flagged call takes the widest slices that it can, since each has its own signals and headers.
template <class Call, class... Plan>
bool choose_direct(const Layout& layout, Call& call, const Plan&... small) {
  return (try_direct(layout, call, small..., kFlaggedShareBytes) && call.tiling.is_flagged) ||
         try_direct(layout, call, small..., kSmallestSliceBytes);
}

}  // namespace

bool is_small_plan(int tokens, int top_k, int experts) {
  return int64_t{tokens} * top_k <= kPiece && experts <= kSmallExperts;
}

void size_plan(const Layout& layout, PlanCall& call) {
  const Routing& routing = call.routing;
  call.is_small = is_small_plan(routing.tokens, routing.top_k, call.experts);
  // A channel with no token still takes part if there may be many rows to zero.
  constexpr int kRowsPerChannel = 32;
  call.channels = min(layout.channels, max(routing.tokens, routing.capacity / kRowsPerChannel));
}

void set_tiling(const Layout& layout, PlanCall& call) {
  call.tiling = scatter_tiling(layout, call.routing, header_of(call));
}

void set_tiling(const Layout& layout, DispatchCall& call, const PlanCall& small) {
  call.tiling = scatter_tiling(layout, call.routing, header_of(call, small), call.width,
                               size_of(call.element), call.fp8);
}

bool set_direct_tiling(const Layout& layout, DispatchCall& call, const PlanCall& small) {
  return choose_direct(layout, call, small);
}

void set_tiling(const Layout& layout, CombineCall& call) {
  call.weights_tiling = scatter_tiling(layout, call.routing, {0, 1});
  const int node_size = layout.extent.node_size, marks = sizeof(Mark) * node_size;
  call.inboxes = call.shares_choices ? node_size : min(call.routing.top_k, node_size);
  const int64_t slot_bytes =
      min(node_size > 1 ? layout.slot_bytes : INT64_MAX, Tiling::kLargestSection) - kRowAlignment;

  Tiling& tiling = call.tiling = {{}, {}, call.routing.top_k};
  tiling.cut(call.width, size_of(call.wire), call.fp8, (slot_bytes - marks) / call.inboxes);
  tiling.tokens =
      min<int64_t>(slot_bytes / (int64_t{call.inboxes} * tiling.bytes + marks), kTileTokens);
}

bool set_direct_tiling(const Layout& layout, CombineCall& call) {
  return choose_direct(layout, call);
}

}  // namespace jax_ep
