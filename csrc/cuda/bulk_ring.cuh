// A warp's ring of shared memory, which Hopper's copy engine fills with bulk copies. The loads in
// flight then need no registers, and an SM can have twice as many.
#pragma once

#include <cuda/ptx>

#include "csrc/cuda/block.cuh"

namespace jax_ep::gpu {

// The whole warp calls each method.
struct BulkRing {
  static constexpr int kStages = 4, kStageBytes = 2 << 10;
  // The rings take the place of the operation's memory, and reach beyond it.
  static constexpr int kOffset = kWorkspaceBytes + kChannelBytes;

  alignas(128) uint4 stages[kStages][kStageBytes / sizeof(uint4)];
  uint64_t is_full[kStages];  // An mbarrier for each stage.
  uint32_t parities;          // A bit for each, with the parity of the phase that ends next.

  // Whether this card has bulk copies, and the launch has left room for the rings.
  __device__ __forceinline__ static bool is_there() {
#if __CUDA_ARCH__ >= 900
    return cuda::ptx::get_sreg_dynamic_smem_size() > kSharedBytes;
#else
    return false;
#endif
  }

  __device__ __forceinline__ static BulkRing& own() {
    using All = BulkRing[kWarps];
    return shared_part<All, kOffset, sizeof(All)>()[warp()];
  }

  // A barrier must follow.
  __device__ __forceinline__ void open() {
#if __CUDA_ARCH__ >= 900
    if (lane() < kStages) cuda::ptx::mbarrier_init(is_full + lane(), 1);
    if (lane() == 0) parities = 0;
    cuda::ptx::fence_proxy_async();
#endif
  }

  // The copy engine is another proxy, to which an acquire does not extend without this fence.
  __device__ __forceinline__ static void see_acquired_writes() {
#if __CUDA_ARCH__ >= 900
    cuda::ptx::fence_proxy_async();
#endif
  }

  // Calls `use(j, copy)` for each j < count, with a copy of `bytes` from where `next()` points.
  template <class Next, class Use>
  __device__ __forceinline__ void read(int count, int bytes, Next next, Use use) {
#if __CUDA_ARCH__ >= 900
    uint32_t own_parities = parities;
    JAX_EP_NO_UNROLL
    for (int j = 0; j < min(count, kStages); ++j) start(j, next(), bytes);
    JAX_EP_NO_UNROLL
    for (int j = 0; j < count; ++j) {
      const int stage = j % kStages;
      wait(stage, own_parities >> stage & 1);
      own_parities ^= 1 << stage;
      use(j, stages[stage]);
      // This fence and the warp's barrier order the lanes' reads of the stage before the next copy
      // into it.
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      __syncwarp();
      if (j + kStages < count) start(stage, next(), bytes);
    }
    if (lane() == 0 && count > 0) parities = own_parities;
    __syncwarp();
#endif
  }

#if __CUDA_ARCH__ >= 900
 private:
  __device__ __forceinline__ void start(int stage, const std::byte* from, int bytes) {
    using namespace cuda::ptx;
    if (lane() != 0) return;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, is_full + stage, bytes);
    uint64_t evict_first;  // As for Cache::kPass.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
    const uint32_t to = __cvta_generic_to_shared(stages[stage]);
    const uint32_t barrier = __cvta_generic_to_shared(is_full + stage);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "l"(evict_first)
        : "memory");
  }

  // The copy reads this GPU's own memory, so only a broken card could miss the deadline.
  __device__ __forceinline__ void wait(int stage, uint32_t parity) {
    constexpr uint64_t kDeadlineNs = 10'000'000'000;
    if (cuda::ptx::mbarrier_try_wait_parity(is_full + stage, parity)) return;
    const uint64_t start = Timer::now_ns();
    while (!cuda::ptx::mbarrier_try_wait_parity(is_full + stage, parity)) {
      if (Timer::since(start) > kDeadlineNs) __trap();
    }
  }
#endif
};

constexpr int kSharedBytesWithRings = BulkRing::kOffset + kWarps * sizeof(BulkRing);

}  // namespace jax_ep::gpu
