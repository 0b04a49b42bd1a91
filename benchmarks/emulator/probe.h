// The emulator's side of csrc/protocol/probe.h.
#pragma once

#include "benchmarks/emulator/world.h"
#include "csrc/protocol/block.h"

namespace emulator {

#ifdef __CUDACC__
extern __constant__ World world;

JAX_EP_DEVICE uint64_t now() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}
JAX_EP_DEVICE void lower(uint64_t* word, uint64_t value) {
  atomicMin(reinterpret_cast<unsigned long long*>(word), value);
}
#else
inline World world;

// On a CPU no time passes, and none is measured.
inline uint64_t now() { return 0; }
inline void lower(uint64_t*, uint64_t) {}
#endif

// The number of turns is bounded, so that a clock that jumps cannot hold a kernel.
JAX_EP_DEVICE void hold_until(uint64_t time) {
  JAX_EP_NO_UNROLL
  for (int turn = 0; turn < 100000 && now() < time; ++turn) {
  }
}

JAX_EP_DEVICE Trace& trace_of(const Control& control) {
  return world.traces[&control - world.controls];
}

}  // namespace emulator

namespace jax_ep {

struct Probe {
  JAX_EP_DEVICE static void begin_block(const Comm& comm) {
    if (Block::thread() == 0)
      emulator::lower(&emulator::trace_of(*comm.control).start, emulator::now());
  }
  JAX_EP_DEVICE static void end_block(const Comm& comm) {
    Block::sync();
    if (Block::thread() == 0)
      Atomics::store_max(&emulator::trace_of(*comm.control).end, emulator::now());
  }
  JAX_EP_DEVICE static void before_release() {
    emulator::hold_until(emulator::now() + emulator::world.costs.release);
  }
  JAX_EP_DEVICE static void before_load([[maybe_unused]] bool is_peers) {
#ifdef __CUDACC__
    // Many warps wait here at once, and an SM's own clock is quicker to read. It ticks at 2 GHz at
    // most.
    const unsigned start = clock(), cycles = is_peers ? 2 * emulator::world.costs.load : 0;
    while (static_cast<unsigned>(clock()) - start < cycles) {
    }
#endif
  }
};

}  // namespace jax_ep
