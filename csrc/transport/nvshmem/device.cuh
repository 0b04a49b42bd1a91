// The device's side of the transport through NVSHMEM. It uses only NVSHMEM's public API.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include "csrc/transport/transport.h"

namespace jax_ep {

JAX_EP_DEVICE bool Transport::is_available() { return true; }

// NVSHMEM picks the queue pair: 3.4.5 and 3.9.1 by the block's index, and 3.5.19 in rotation.
//
// The signal is an add and not a set. NVSHMEM 3.4.5's IBRC transport makes a set a plain RDMA
// write, which PCIe's relaxed ordering may let pass the data, while an atomic waits for the writes
// before it. On IBGDA an add also takes fewer work requests.
JAX_EP_DEVICE bool Transport::put_with_signal(Control& control, int, int to, void* target,
                                              const void* source, int64_t bytes, uint64_t* signal,
                                              uint64_t increase) {
  // The barrier and the fence order the block's writes to `source` before the NIC's reads. The
  // other threads wait for the fence in the barrier with which NVSHMEM's call begins.
  __syncthreads();
  if (threadIdx.x == 0) __threadfence_system();
  nvshmemx_putmem_signal_nbi_block(target, source, bytes, signal, increase, NVSHMEM_SIGNAL_ADD,
                                   control.epoch.topology.processes[to]);
  return true;
}

// NVSHMEM promises that a put's data has arrived only to those who see its signal through a test
// or a wait, and its waits have no deadline. How it keeps the promise depends on the version and
// the transport: 3.4.5's test flushes the NIC's writes if the proxy is in use, and not under IBGDA.
JAX_EP_DEVICE bool Transport::test_signal(uint64_t* signal, uint64_t value) {
  if (!nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, value)) return false;
  // The fence makes the test an acquire, which pairs with the put.
  __threadfence_system();
  return true;
}

}  // namespace jax_ep
