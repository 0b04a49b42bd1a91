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

// One row that a dispatch makes from a token.
struct RowEntry {
  static constexpr int kMost = 896;
  static_assert(kMost >= kMaxTopK);

  int32_t row;
  float weight;
  int choice;
};

using RowList = WorkList<RowEntry>;

// Returns the first of an item's rows.
__device__ __forceinline__ const RowEntry* rows_of(const WorkItem& item) {
  return RowList::get().entries + item.first;
}

// Calls `work(list)` for each batch of the tile's tokens, of all ranks, that have rows here.
// `item.peer` is where a token is staged, or null if it is read from this rank's own arrays.
template <class Work>
__device__ __forceinline__ void for_each_row_list(const DispatchCall& call, const ScatterStep& step,
                                                  Work work) {
  const auto append = [&](TokenLanes<RowEntry>& lanes) {
    lanes.append_rows(call, step, [](auto... fields) { return RowEntry{fields...}; });
  };
  const auto prepare = [&](WorkItem& item) {
    if (item.size == 0 || !is_staged(call, step, item.token.source)) return item.size > 0;
    item.peer = staged_token(step, item.token.source, item.token.i);
    return item.peer != nullptr;
  };
  const int top_k = call.routing.top_k;
  for_each_batch<RowEntry>(step, step.all_tokens(), top_k, top_k, append, prepare, work);
}

// One warp calls `work(item, part)` for each part < `parts` of each of those tokens.
template <class Work>
__device__ __forceinline__ void for_each_token(const DispatchCall& call, const ScatterStep& step,
                                               int parts, Work work) {
  for_each_row_list(call, step, [&](RowList& list) { for_each_task(list, parts, work); });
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
  __device__ __forceinline__ Parts(const DispatchCall& call, const Tile& tile)
      : call_(call), tile_(tile), first_(span_of(call, tile, 0)) {}

  __device__ __forceinline__ int size() const {
    int parts = CopySegment::count(first_.bytes);
    JAX_EP_NO_UNROLL
    for (int j = 1; j < call_.leaves; ++j) {
      parts += CopySegment::count(span_of(call_, tile_, j).bytes);
    }
    return parts;
  }

  // Calls `use(leaf, span)` with the bytes of one part.
  template <class Use>
  __device__ __forceinline__ void find(int part, Use use) const {
    int j = 0;
    Span span = first_;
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
  const Span first_;  // Most calls have only this leaf.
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
        const RowEntry* rows = rows_of(item);
        const auto for_each_place = [&, count = item.size](auto use) {
          JAX_EP_NO_UNROLL
          for (int j = 0; j < count; ++j) use(first + rows[j].row * leaf.row_bytes);
        };
        copy(access_of(leaf, span), x, staging(step), span.bytes, for_each_place, Cache::kPass);
      });
    });
  }
};

}  // namespace jax_ep::gpu
