// The shape of a thread block, and its shared memory.
#pragma once

#include "csrc/common/portable.h"

namespace jax_ep::gpu {

constexpr unsigned kAllLanes = ~0u;

// At 128 registers a thread, one block of this size fills an SM.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarp; }
__device__ __forceinline__ unsigned lanes_before() { return (1u << lane()) - 1; }

// These return their argument, but hide from the compiler how it was computed. It then keeps the
// value in a register, and does not compute it again at each use.
__device__ __forceinline__ int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// The whole warp calls this between a run of loads and their first use. To save registers, ptxas
// would otherwise issue the last loads only after the first have come, and so wait twice.
__device__ __forceinline__ void issue_loads() { __syncwarp(); }

// Returns the pointer that the lane `from` has.
template <class T>
__device__ __forceinline__ T* shuffle(T* pointer, int from) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), from));
}

// Each lane of a warp gives a pointer, and the whole warp then takes those that are not null, in
// the order of the lanes.
template <class T>
class LanePointers {
 public:
  __device__ __forceinline__ explicit LanePointers(T* own)
      : own_(own), left_(__ballot_sync(kAllLanes, own != nullptr)) {}

  __device__ __forceinline__ int size() const { return __popc(left_); }
  __device__ __forceinline__ T* pop() {
    const int from = __ffs(left_) - 1;
    left_ &= left_ - 1;
    return shuffle(own_, from);
  }

 private:
  T* const own_;
  unsigned left_;
};

// A block's dynamic shared memory holds the three objects of `Block`.
// Together they stay below 99 KB, which is all that a block can have on sm_86 and sm_89.
constexpr int kWorkspaceBytes = 33 << 10, kChannelBytes = 31 << 10, kOperationBytes = 34 << 10;
constexpr int kSharedBytes = kWorkspaceBytes + kChannelBytes + kOperationBytes;

template <class T, int kOffset, int kBytes>
__device__ __forceinline__ T& shared_part() {
  static_assert(sizeof(T) <= kBytes);
  extern __shared__ __align__(128) uint4 memory[];
  return *reinterpret_cast<T*>(memory + kOffset / sizeof(uint4));
}

}  // namespace jax_ep::gpu
