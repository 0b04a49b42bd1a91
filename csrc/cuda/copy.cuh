// How a warp copies a part of a row to one place or several.
#pragma once

#include "csrc/cuda/segment.cuh"

namespace jax_ep::gpu {

// Each lane loads this many vectors before it stores any, so an SM has 56 KB of loads in flight.
constexpr int kDepth = 7;
using CopySegment = Segment<kVectorBytes, kDepth>;
// Across nodes few SMs do the work, and a load takes longer, so a lane takes twice as many there.
constexpr int kWideDepth = 2 * kDepth;
using WideSegment = Segment<kVectorBytes, kWideDepth>;

// Copies `bytes` from `from` to several places, with loads and stores of N bytes.
// `for_each_place(use)` must call `use(place)` for each of them.
template <int N, int kVectors = N == kVectorBytes ? kDepth : 4, class ForEachPlace>
__device__ __forceinline__ void copy_by(const std::byte* from, Cache reading, int bytes,
                                        ForEachPlace for_each_place, Cache writing) {
  using Segment = Segment<N, kVectors>;
  JAX_EP_NO_UNROLL
  for (Segment segment(0, bytes); segment.first < bytes; segment.first += Segment::kWidth) {
    Vector<std::byte, N> x[Segment::kDepth];
    with_cache(reading, [&](Cache cache) {
      segment.for_each([&](int d, Column at) { x[d] = segment.load(from, at, cache); });
    });
    for_each_place([&](std::byte* place) {
      with_cache(writing, [&](Cache cache) {
        segment.for_each([&](int d, Column at) { segment.store(x[d], place, at, cache); });
      });
    });
  }
}

// Calls `copy_by` with the widest access of at most `access` bytes.
template <class... Arguments>
__device__ __forceinline__ void copy(int access, Arguments... arguments) {
  if (access == kVectorBytes) return copy_by<kVectorBytes>(arguments...);
  if (access >= 4) return copy_by<4>(arguments...);
  copy_by<1>(arguments...);
}

// Drops the whole lines of some bytes from the L2 cache, so that they are not written back. Their
// contents are then undefined. The whole warp calls it after a copy of at most one segment, which
// must have been the last read of those bytes. For the memory model it is a write, so the channel's
// next signal orders it before any reuse.
__device__ __forceinline__ void discard(const std::byte* data, int bytes) {
  static_assert(CopySegment::kWidth <= kWarp * kCacheLineBytes);
  __syncwarp();  // A line holds bytes that other lanes have read.
  const int skip = -reinterpret_cast<uintptr_t>(data) % kCacheLineBytes;
  const int at = skip + lane() * kCacheLineBytes;
  if (at + kCacheLineBytes > bytes) return;
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(data + at) : "memory");
}

}  // namespace jax_ep::gpu
