// Asynchronous copies from global to shared memory. Their data needs no registers on the way.
#pragma once

#include <cstdint>

namespace jax_ep::gpu {

// Starts to copy one vector, which is marked as for Cache::kPass. If it is not `is_there`, the copy
// reads nothing and gives zeros.
__device__ __forceinline__ void start_copy(uint4* to, const void* from, bool is_there) {
  uint64_t evict_first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address),
               "l"(from), "r"(is_there ? 16 : 0), "l"(evict_first)
               : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most the newest `kGroups` of this thread's groups are still under way.
template <int kGroups>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

}  // namespace jax_ep::gpu
