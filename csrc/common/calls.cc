#include "csrc/common/calls.h"

namespace jax_ep {

int small_plan_channels(const Layout& layout, const PlanCall& call) {
  const Routing& routing = call.routing;
  if (routing.tokens * routing.top_k > kPiece || call.experts > kSmallExperts) return 0;
  // A channel with no token still takes part if there may be many rows to zero.
  constexpr int kRowsPerChannel = 32;
  return min(layout.channels, max(routing.tokens, routing.capacity / kRowsPerChannel));
}

Tiling tiling_of(const Layout& layout, const DispatchCall& call) {
  // A step stages at most this much, so that the data is still in the L2 cache when it is read.
  constexpr int64_t kStagedBytes = 128 << 10;
  const int sections = layout.extent.sources + layout.extent.nodes - 1;
  const int64_t section_bytes =
      min(layout.slot_bytes / sections / kAlignment * kAlignment, kHeaderBytes + kStagedBytes);
  const bool stages = layout.ranks > 1 || call.fp8.block;
  return {call.width, size_of(call.element), call.fp8, stages ? section_bytes : 0};
}

Tiling tiling_of(const Layout& layout, const CombineCall& call) {
  return {call.width, size_of(call.wire), call.fp8, layout.ranks > 1 ? layout.section_bytes : 0};
}

}  // namespace jax_ep
