// What the emulator needs from the machine. gpu.cu and cpu.cc each define it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "benchmarks/emulator/world.h"
#include "csrc/runtime/backend.h"

namespace emulator::device {

// Prepares the device, and returns its name.
std::string open();
// Returns how many blocks each of `real` ranks can have beside the NICs.
int most_blocks(int real);

// Allocates zeroed memory, which is freed with its last owner.
std::shared_ptr<std::byte> allocate(int64_t bytes);
void copy(void* to, const void* from, int64_t bytes);

// Calls `launch(rank, stream)` for each real rank, starts them all together, and waits for them.
// Without `has_nics`, messages are delivered at once.
void run(World world, bool has_nics, const std::function<void(int, backend::Stream)>& launch);

// Calls `use(row, column)` on the device for each element of a matrix.
#ifdef __CUDACC__
#define EMULATOR_LAMBDA [=] __host__ __device__

template <class Use>
__global__ void each_element(int columns, Use use) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) use(blockIdx.x, column);
}

template <class Use>
void for_each(int rows, int columns, Use use) {
  if (rows > 0) each_element<<<rows, 256>>>(columns, use);
}
#else
#define EMULATOR_LAMBDA [=]

template <class Use>
void for_each(int rows, int columns, Use use) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) use(row, column);
  }
}
#endif

}  // namespace emulator::device
