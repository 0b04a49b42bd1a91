// A warp's ring of shared memory, which Hopper's copy engine fills with bulk copies. The loads in
// flight then need no registers, and an SM can have several times as many.
#pragma once

#include <cuda/ptx>

#include "csrc/cuda/warp.cuh"

namespace jax_ep::gpu {

struct BulkRing {
#ifndef STAGES
#define STAGES 4
#endif
  static constexpr int kStages = STAGES, kStageBytes = 2 << 10;

  alignas(128) std::byte stages[kStages][kStageBytes];
  uint64_t is_full[kStages];  // An mbarrier for each stage.
  uint32_t phases;            // A bit for each of them.

  // Returns this warp's ring. The rings take the place of the operation's memory, and reach beyond.
  __device__ __forceinline__ static BulkRing& own() {
    using All = BulkRing[kWarps];
    return shared_part<All, kWorkspaceBytes + kChannelBytes, sizeof(All)>()[warp()];
  }

  // The whole warp calls each of these.

  __device__ __forceinline__ void open() {
    if (lane() < kStages) cuda::ptx::mbarrier_init(is_full + lane(), 1);
    if (lane() == 0) phases = 0;
  }

  // Calls `use(j, copy)` for each j < count, with a copy of `bytes` from where `next()` points.
  template <class Next, class Use>
  __device__ __forceinline__ void read(int count, int bytes, Next next, Use use) {
    uint32_t parities = phases;
    const auto start = [&](int stage) {
      const std::byte* from = next();
      if (lane() != 0) return;
      using namespace cuda::ptx;
      mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, is_full + stage, bytes);
      uint64_t evict_first;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(address_of(stages[stage])),
          "l"(from), "r"(bytes), "r"(address_of(is_full + stage)), "l"(evict_first)
          : "memory");
    };
    JAX_EP_NO_UNROLL
    for (int j = 0; j < min(count, kStages); ++j) start(j);
    JAX_EP_NO_UNROLL
    for (int j = 0, stage = 0; j < count; ++j, stage = stage + 1 == kStages ? 0 : stage + 1) {
      while (!cuda::ptx::mbarrier_try_wait_parity(is_full + stage, parities >> stage & 1)) {
      }
      parities ^= 1 << stage;
      use(j, stages[stage]);
      // The copy engine is another proxy. This fence and the warp's barrier order the lanes' reads
      // of the stage before the next copy into it.
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      __syncwarp();
      if (j + kStages < count) start(stage);
    }
    phases = parities;
  }

 private:
  __device__ __forceinline__ static uint32_t address_of(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }
};

}  // namespace jax_ep::gpu
