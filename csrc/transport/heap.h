// The host's side of a transport that has a symmetric heap. Its processes are numbered as JAX's
// are. Failures are thrown as std::runtime_error.
#pragma once

#include <cstdint>
#include <string>

namespace jax_ep::heap {

// Process 0 makes an id, and every process of the job passes it to `start`.
std::string make_unique_id();
void start(int device, const std::string& unique_id, int process, int processes);

// Whether kernels drive the NIC themselves. If not, they hand their puts to a CPU proxy thread.
bool is_gpu_initiated(int device);

// Whether this device's driver would let the heap grow after `start`.
bool can_grow(int device);
// Returns the device's free memory, which does not include XLA's pool.
int64_t free_bytes(int device);

// Every process of the job makes these calls, with the same sizes and in the same order.
// `allocate` returns 0 if the heap has no room and cannot grow, or if it failed to grow. In the
// second case the heap is gone.
uintptr_t allocate(int device, int64_t bytes);
void release(int device, uintptr_t data);

// Returns where this process has mapped `process`'s copy of `data`, or 0 if it has not.
uintptr_t peer(uintptr_t data, int process);

}  // namespace jax_ep::heap
