// The emulator on a CPU, with a thread for each block. It checks the results, and measures nothing.
#include <cstdlib>
#include <cstring>

#include "benchmarks/emulator/device.h"
#include "csrc/host/block.h"
#include "csrc/host/blocks.h"

namespace emulator::device {

std::string open() { return "a CPU, which measures no times"; }
int most_blocks(int) { return kMaxChannels; }

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  // Large blocks from calloc take memory only where they are written.
  const std::shared_ptr<void> block(std::calloc(bytes + kAlignment, 1), std::free);
  if (!block) throw std::bad_alloc();
  const auto address = round_up<uintptr_t>(reinterpret_cast<uintptr_t>(block.get()), kAlignment);
  return {block, reinterpret_cast<std::byte*>(address)};
}

void copy(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

void run(World given, bool, const std::function<void(int, backend::Stream)>& launch) {
  world = given;
  world.costs = {};
  host::run_blocks(world.real, [&](int rank) {
    launch(rank, nullptr);
    return true;
  });
}

}  // namespace emulator::device
