// The row operations of a dispatch that only copies bytes. A warp reads a segment of a token once,
// and writes it to each of the token's rows.
#pragma once

#include "csrc/cuda/segment.cuh"
#include "csrc/cuda/work_items.cuh"
#include "csrc/ops/dispatch.h"

namespace jax_ep::gpu {

// Each lane loads this many vectors before it stores any, so an SM has 56 KB of loads in flight.
constexpr int kDepth = 7;

// Returns the cache policy for staged tokens. In a call of several steps, the rows that are written
// meanwhile would evict a token from the L2 cache before its last read, so it is marked to stay.
__device__ __forceinline__ Cache staging(const Step& step) {
  return step.tile.tokens == step.tokens.size ? Cache::kPass : Cache::kKeep;
}

// Runs `for_each_item` over the tile's tokens, of all ranks, that have rows here. `item.peer` is
// where the token is staged, or null if it is read from this rank's own arrays.
template <class... Work>
__device__ __forceinline__ void for_each_token(const DispatchCall& call, const Step& step,
                                               int parts, Work... work) {
  const auto prepare = [&](WorkItem& item) {
    item.peer = nullptr;
    if (item.rows == 0 || !is_staged(call, step, item.source)) return item.rows > 0;
    item.peer = staged_token(step, item.source, item.i);
    return item.peer != nullptr;
  };
  for_each_item(call, step, {step.channel.rank(), step.channel.layout().ranks}, parts, prepare,
                work...);
}

// One warp calls `work(i, target(i), part)` for each part of each of this rank's tokens in the
// tile, unless `target(i)` is null.
template <class Target, class Work>
__device__ __forceinline__ void for_each_own(const Tile& tile, int parts, Target target,
                                             Work work) {
  JAX_EP_NO_UNROLL
  for (int item = warp(); item < tile.tokens * parts; item += kWarps) {
    if (std::byte* staged = target(item / parts)) work(item / parts, staged, item % parts);
  }
}

// Cuts the leaves of a token in a tile into parts that a warp can copy with one load of a segment.
class Parts {
 public:
  __device__ Parts(const DispatchCall& call, const Tile& tile) : call_(call), tile_(tile) {}

  __device__ __forceinline__ int size() const {
    int parts = 0;
    JAX_EP_NO_UNROLL
    for (int j = 0; j < call_.leaves; ++j) parts += Wide::count(span_of(call_, tile_, j).bytes);
    return parts;
  }

  // Calls `use(leaf, span)` with the bytes of one part.
  template <class Use>
  __device__ __forceinline__ void find(int part, Use use) const {
    int j = 0;
    Span span = span_of(call_, tile_, 0);
    while (part >= Wide::count(span.bytes)) {
      part -= Wide::count(span.bytes);
      span = span_of(call_, tile_, ++j);
    }
    const int skip = part * Wide::kWidth;
    use(call_.leaf[j],
        Span{span.at + skip, span.from + skip, min(span.bytes - skip, Wide::kWidth)});
  }

 private:
  using Wide = Segment<kVectorBytes, kDepth>;

  const DispatchCall& call_;
  const Tile& tile_;
};

// Copies `bytes` from `from` to `to(j)` for each j < `count`, with loads and stores of N bytes.
template <int N, class To>
__device__ __forceinline__ void copy_by(const std::byte* from, Cache reading, int bytes, int count,
                                        To to, Cache writing) {
  using Segment = Segment<N, N == kVectorBytes ? kDepth : 4>;
  JAX_EP_NO_UNROLL
  for (Segment segment(0, bytes); segment.first < bytes; segment.first += Segment::kWidth) {
    Vector<std::byte, N> x[Segment::kDepth];
    segment.for_each([&](int d, int at) { x[d] = segment.load(from, at, reading); });
    JAX_EP_NO_UNROLL
    for (int j = 0; j < count; ++j) {
      std::byte* place = to(j);
      segment.for_each([&](int d, int at) { segment.store(x[d], place, at, writing); });
    }
  }
}

// Calls `copy_by` with the widest access that the span's alignment allows.
template <class... Arguments>
__device__ __forceinline__ void copy(const Leaf& leaf, const Span& span, Arguments... arguments) {
  const int access = access_bytes(leaf.row_bytes | span.from | span.bytes, leaf.x, leaf.rows);
  if (access == kVectorBytes) return copy_by<kVectorBytes>(arguments...);
  if (access >= 4) return copy_by<4>(arguments...);
  copy_by<1>(arguments...);
}

struct CopyStager {
  template <class Target>
  __device__ __forceinline__ static void stage(const DispatchCall& call, const Step& step,
                                               Target target) {
    const Parts parts(call, step.tile);
    for_each_own(step.tile, parts.size(), target, [&](int i, std::byte* staged, int part) {
      parts.find(part, [&](const Leaf& leaf, const Span& span) {
        copy(
            leaf, span, own_span(leaf, span, step.token(i)), staging(step), span.bytes, 1,
            [&](int) { return staged + span.at; }, staging(step));
      });
    });
  }
};

struct CopyPuller {
  static constexpr bool kMayPlan = true, kHasWeightGrads = false;

  __device__ __forceinline__ static void pull(const DispatchCall& call, const Step& step) {
    const Parts parts(call, step.tile);
    for_each_token(call, step, parts.size(), [&](const WorkItem& item, int part) {
      parts.find(part, [&](const Leaf& leaf, const Span& span) {
        const std::byte* x =
            item.peer ? item.peer + span.at : own_span(leaf, span, step.token(item.i));
        std::byte* first = leaf.rows + span.from;
        const int32_t* rows = work_list().row + item.entry;
        copy(
            leaf, span, x, staging(step), span.bytes, item.rows,
            [&](int j) { return first + rows[j] * leaf.row_bytes; }, Cache::kPass);
      });
    });
  }
};

}  // namespace jax_ep::gpu
