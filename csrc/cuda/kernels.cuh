// How every kernel is loaded and launched.
#pragma once

#include <cstdlib>

#include "csrc/cuda/launch.h"
#include "csrc/cuda/warp.cuh"

#ifndef kLaunchBytes
#define kLaunchBytes kSharedBytes
#endif
namespace jax_ep::gpu {

// Every kernel begins with this. It may start while the one before it in the stream is ending.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

template <class... Arguments>
static void launch(void (*kernel)(Arguments...), int blocks, backend::Stream stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const bool pdl = std::getenv("KNOB_PDL");
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), kLaunchBytes,
                                  static_cast<cudaStream_t>(stream), &attribute, pdl};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers),
        "launching a kernel");
}

// CUDA loads a kernel at its first launch, and may wait for running kernels to do so. One of ours
// may be waiting for that very launch. To avoid this deadlock, `describe` loads them all
// beforehand.
template <class Kernel>
static void preload(Kernel kernel) {
  const void* function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function), "loading jax-ep's kernels");
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kLaunchBytes),
        "giving jax-ep's kernels their shared memory");
}

}  // namespace jax_ep::gpu
