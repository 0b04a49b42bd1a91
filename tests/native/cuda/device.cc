#include "tests/native/device.h"

#include "csrc/cuda/launch.h"

namespace driver::device {
namespace {

using jax_ep::gpu::check;

// It does not block, so that an endpoint's copies pass a kernel that waits.
cudaStream_t own_stream() {
  thread_local cudaStream_t own = nullptr;
  if (!own) check(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking), "creating a stream");
  return own;
}

}  // namespace

const bool kIsGpu = true;

void* allocate(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating an array");
  return data;
}

void release(void* data) { cudaFree(data); }

void copy(void* to, const void* from, size_t bytes) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, own_stream()), "copying");
  finish();
}

jax_ep::backend::Stream stream() { return own_stream(); }

void finish() { check(cudaStreamSynchronize(own_stream()), "waiting for a call"); }

}  // namespace driver::device
