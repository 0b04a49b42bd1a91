#include "tests/native/device.h"

#include <cstdlib>
#include <cstring>

namespace driver::device {

const bool kIsGpu = false;

// Fresh pages would pass for rows that a call has zeroed.
void* allocate(size_t bytes) { return std::memset(std::malloc(bytes), 0x5a, bytes); }
void release(void* data) { std::free(data); }
void copy(void* to, const void* from, size_t bytes) {
  if (bytes) std::memcpy(to, from, bytes);
}
jax_ep::backend::Stream stream() { return nullptr; }
void finish() {}

}  // namespace driver::device
