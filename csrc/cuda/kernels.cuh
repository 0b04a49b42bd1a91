// How every kernel is loaded and launched.
#pragma once

#include "csrc/cuda/launch.h"
#include "csrc/cuda/warp.cuh"

namespace jax_ep::gpu {

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int blocks, backend::Stream stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kThreads),
                         pointers, kSharedBytes, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

// CUDA loads a kernel at its first launch, and may wait for running kernels to do so. One of ours
// may be waiting for that very launch. To avoid this deadlock, `describe` loads them all
// beforehand.
template <class Kernel>
void preload(Kernel kernel) {
  const void* function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function), "loading jax-ep's kernels");
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "giving jax-ep's kernels their shared memory");
}

}  // namespace jax_ep::gpu
