// The shape of a thread block, and its shared memory.
#pragma once

#include "csrc/common/portable.h"

namespace jax_ep::gpu {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

// At 128 registers a thread, one block of this size fills an SM.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarp; }
__device__ __forceinline__ unsigned lanes_before() { return (1u << lane()) - 1; }

constexpr int kWorkspaceBytes = 33 << 10;

__device__ __forceinline__ void* workspace_bytes() {
  __shared__ uint4 memory[kWorkspaceBytes / sizeof(uint4)];
  return memory;
}

// All phases of a kernel reuse this shared memory, so each must end with a barrier.
template <class T>
__device__ __forceinline__ T& workspace() {
  static_assert(sizeof(T) <= kWorkspaceBytes);
  return *static_cast<T*>(workspace_bytes());
}

}  // namespace jax_ep::gpu
