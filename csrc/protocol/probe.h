// The places at which the emulator of benchmarks/ times a kernel, and adds the latency of NVLink.
// In the library they compile to nothing.
#pragma once

#include "csrc/common/control.h"

#ifdef JAX_EP_PROBE_HEADER
#include JAX_EP_PROBE_HEADER
#else
namespace jax_ep {

struct Probe {
  // The whole block calls these two, first and last in a kernel.
  JAX_EP_DEVICE static void begin_block(const Comm&) {}
  JAX_EP_DEVICE static void end_block(const Comm&) {}
  // A thread is about to store a signal to a neighbour.
  JAX_EP_DEVICE static void before_release() {}
  // A thread is about to wait for a load from a buffer, which is a neighbour's if `is_peers`.
  JAX_EP_DEVICE static void before_load(bool /*is_peers*/) {}
};

}  // namespace jax_ep
#endif
