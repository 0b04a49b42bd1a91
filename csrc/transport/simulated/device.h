// The host backend's transport, which hands each put to the simulated network.
#pragma once

#include "csrc/protocol/block.h"
#include "csrc/transport/simulated/network.h"

namespace jax_ep {

inline bool Transport::is_available() { return true; }

inline bool Transport::put_with_signal(Control& control, int channel, int to, void* target,
                                       const void* source, int64_t bytes, uint64_t* signal,
                                       uint64_t increase) {
  return static_cast<SimulatedNetwork*>(control.epoch.transport)
      ->put_with_signal(channel, to, target, source, bytes, signal, increase);
}

inline bool Transport::test_signal(uint64_t* signal, uint64_t value) {
  return Atomics::load_acquire(signal) >= value;
}

}  // namespace jax_ep
