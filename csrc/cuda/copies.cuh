// The row operations of a dispatch that only copies bytes. A warp reads a segment of a token once,
// and writes it to each of the token's rows.
#pragma once

#include "csrc/cuda/copy.cuh"
#include "csrc/cuda/work_items.cuh"
#include "csrc/ops/dispatch.h"

namespace jax_ep::gpu {

// Returns the cache policy for staged tokens. In a call of several steps, the rows that are written
// meanwhile would evict a token from the L2 cache before its last read, so it is marked to stay.
__device__ __forceinline__ Cache staging(const Step& step) {
  return step.tile.tokens == step.tokens.size ? Cache::kPass : Cache::kKeep;
}

// Runs `for_each_item` over the tile's tokens, of all ranks, that have rows here. `item.peer` is
// where the token is staged, or null if it is read from this rank's own arrays.
template <class... Work>
__device__ __forceinline__ void for_each_token(const DispatchCall& call, const ScatterStep& step,
                                               int parts, Work... work) {
  const auto prepare = [&](WorkItem& item) {
    if (item.rows == 0 || !is_staged(call, step, item.token.source)) return item.rows > 0;
    item.peer = staged_token(step, item.token.source, item.token.i);
    return item.peer != nullptr;
  };
  for_each_item(call, step, step.all_tokens(), parts, prepare, work...);
}

// One warp calls `work(i, part)` for each part of each of this rank's tokens in the tile.
template <class Work>
__device__ __forceinline__ void for_each_own(const Tile& tile, int parts, Work work) {
  JAX_EP_NO_UNROLL
  for (int task = warp(); task < tile.tokens * parts; task += kWarps) {
    const auto [i, part] = divide(task, parts);
    work(i, part);
  }
}

// The whole warp calls `use(row)` for each row in which this rank's token `i` is to be staged. Each
// lane looks up one target.
template <class Use>
__device__ __forceinline__ void for_each_staged_row(const DispatchCall& call,
                                                    const ScatterStep& step, int i, Use use) {
  JAX_EP_NO_UNROLL
  for (int target = lane(); target - lane() < step.targets(); target += kWarp) {
    LanePointers rows(target < step.targets() ? staged_row(call, step, i, target) : nullptr);
    JAX_EP_NO_UNROLL
    while (rows.size() > 0) use(rows.pop());
  }
}

// Cuts the leaves of a token in a tile into parts that a warp can copy with one load of a segment.
class Parts {
 public:
  __device__ Parts(const DispatchCall& call, const Tile& tile) : call_(call), tile_(tile) {}

  __device__ __forceinline__ int size() const {
    int parts = 0;
    JAX_EP_NO_UNROLL
    for (int j = 0; j < call_.leaves; ++j)
      parts += CopySegment::count(span_of(call_, tile_, j).bytes);
    return parts;
  }

  // Calls `use(leaf, span)` with the bytes of one part.
  template <class Use>
  __device__ __forceinline__ void find(int part, Use use) const {
    int j = 0;
    Span span = span_of(call_, tile_, 0);
    while (part >= CopySegment::count(span.bytes)) {
      part -= CopySegment::count(span.bytes);
      span = span_of(call_, tile_, ++j);
    }
    const int skip = part * CopySegment::kWidth;
    use(call_.leaf[j],
        Span{span.at + skip, span.from + skip, min(span.bytes - skip, CopySegment::kWidth)});
  }

 private:
  const DispatchCall& call_;
  const Tile& tile_;
};

// Returns the widest access that the span's alignment allows.
__device__ __forceinline__ int access_of(const Leaf& leaf, const Span& span) {
  return access_bytes(leaf.row_bytes | span.from | span.bytes, leaf.x, leaf.rows);
}

struct CopyStager {
  __device__ __forceinline__ static void stage(const DispatchCall& call, const ScatterStep& step) {
    const Parts parts(call, step.tile);
    for_each_own(step.tile, parts.size(), [&](int i, int part) {
      parts.find(part, [&](const Leaf& leaf, const Span& span) {
        const auto for_each_place = [&](auto use) {
          for_each_staged_row(call, step, i, [&](std::byte* row) { use(row + span.at); });
        };
        copy(access_of(leaf, span), own_span(leaf, span, step.token(i)), staging(step), span.bytes,
             for_each_place, staging(step));
      });
    });
  }
};

struct CopiedRows {
  static constexpr bool kMayPlan = true, kHasWeightGrads = false;

  __device__ __forceinline__ static void make_rows(const DispatchCall& call,
                                                   const ScatterStep& step) {
    const Parts parts(call, step.tile);
    for_each_token(call, step, parts.size(), [&](const WorkItem& item, int part) {
      parts.find(part, [&](const Leaf& leaf, const Span& span) {
        const std::byte* x =
            item.peer ? item.peer + span.at : own_span(leaf, span, step.token(item.token.i));
        std::byte* first = leaf.rows + span.from;
        const int32_t* rows = work_list().row + item.entry;
        const auto for_each_place = [&, count = item.rows](auto use) {
          JAX_EP_NO_UNROLL
          for (int j = 0; j < count; ++j) use(first + rows[j] * leaf.row_bytes);
        };
        copy(access_of(leaf, span), x, staging(step), span.bytes, for_each_place, Cache::kPass);
      });
    });
  }
};

}  // namespace jax_ep::gpu
