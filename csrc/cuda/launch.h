// Helpers for launching kernels and checking CUDA's calls.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "csrc/runtime/backend.h"

namespace jax_ep::gpu {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, or the next launch would report it again.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

// Makes a device current and leaves it so. Going back to the thread's former device would create a
// context on GPU 0 in every process; XLA sets the context that it needs itself.
inline void use(int device) { check(cudaSetDevice(device), "selecting the GPU"); }

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int blocks, int threads, backend::Stream stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                         pointers, 0, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

// CUDA loads a kernel at its first launch, and may wait for running kernels to do so. One of ours
// may be waiting for that very launch. To avoid this deadlock, `describe` loads them all
// beforehand.
template <class Kernel>
void preload(Kernel kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading jax-ep's kernels");
}
void preload_plan();
void preload_dispatch();
void preload_combine();

}  // namespace jax_ep::gpu
