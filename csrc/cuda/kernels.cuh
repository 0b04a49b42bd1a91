// How every kernel is loaded and launched.
#pragma once

#include "csrc/cuda/launch.h"
#include "csrc/cuda/warp.cuh"

namespace jax_ep::gpu {

// The blocks of a launch, and the dynamic shared memory of each.
struct Grid {
  int blocks;
  int shared_bytes = kSharedBytes;
};

template <class... Arguments>
void launch(void (*kernel)(Arguments...), Grid grid, backend::Stream stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(grid.blocks), dim3(kThreads),
                         pointers, grid.shared_bytes, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

// CUDA loads a kernel at its first launch, and may wait for running kernels to do so. One of ours
// may be waiting for that very launch. To avoid this deadlock, `describe` loads them all
// beforehand.
template <class Kernel>
void preload(Kernel kernel, int shared_bytes = kSharedBytes) {
  const void* function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function), "loading jax-ep's kernels");
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "giving jax-ep's kernels their shared memory");
}

}  // namespace jax_ep::gpu
