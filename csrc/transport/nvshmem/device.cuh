// The device's side of the transport through NVSHMEM. It uses only NVSHMEM's public API.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include <cuda/atomic>

#include "csrc/protocol/loops.h"
#include "csrc/transport/transport.h"

namespace jax_ep {

JAX_EP_DEVICE bool Transport::is_available() { return true; }

// Returns where NVSHMEM has mapped the put's target, or null if the put goes through a NIC.
JAX_EP_DEVICE void* mapped_target(Control& control, const Put& put) {
  if (put.to == Put::kNowhere || put.bytes == 0) return nullptr;
  return nvshmem_ptr(put.target, control.epoch.processes[put.to]);
}

// A copy by `threads` threads, of which this is `thread`. It rounds the bytes up to whole words,
// which every area has room for.
template <class Word>
JAX_EP_DEVICE void copy_words(void* target, const Put& put, int thread, int threads) {
  map_in_runs<8>(
      ceil_div<int64_t>(put.bytes, sizeof(Word)), thread, threads,
      [&](int i) { return __ldcs(static_cast<const Word*>(put.source) + i); },
      [](int, Word word) { return word; },
      [&](int i, Word word) { static_cast<Word*>(target)[i] = word; });
}

// A put to a peer that NVSHMEM has mapped would be a copy by the calling warp alone, so each such
// put is first copied by its share of all the warps. That happens only if `ranks_per_node` cuts a
// node in parts.
template <class PutOf>
JAX_EP_DEVICE void copy_to_mapped_peers(Control& control, int count, PutOf put_of) {
  const int warps = Block::size() / kWarp, teams = min(count, warps);
  const auto [member, team] = divide_small(Block::thread() / kWarp, teams);
  const int thread = member * kWarp + Block::thread() % kWarp;
  const int threads = divide_small(warps - team + teams - 1, teams).quotient * kWarp;
  JAX_EP_NO_UNROLL
  for (int i = team; i < count; i += teams) {
    const Put put = put_of(i);
    void* target = mapped_target(control, put);
    if (!target) continue;
    if (put.bytes >= kVectorBytes) {
      copy_words<uint4>(target, put, thread, threads);
    } else {
      copy_words<unsigned>(target, put, thread, threads);
    }
  }
  __syncthreads();
}

// Each warp posts its own puts. NVSHMEM picks the queue pair: 3.4.5 and 3.9.1 by the block's index,
// and 3.5.19 in rotation.
//
// The signal is an add and not a set. NVSHMEM 3.4.5's IBRC transport makes a set a plain RDMA
// write, which PCIe's relaxed ordering may let pass the data, while an atomic waits for the writes
// before it. On IBGDA an add also takes fewer work requests.
template <class PutOf>
JAX_EP_DEVICE int Transport::put_all(Control& control, int, int count, PutOf put_of) {
  const int warp = Block::thread() / kWarp, lane = Block::thread() % kWarp;
  __syncthreads();
  if (count > 0) copy_to_mapped_peers(control, count, put_of);
  if (warp >= count) return -1;

  // The barriers and this fence order the block's writes before the NIC's reads, and before the
  // signals to mapped peers.
  cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_system);
  JAX_EP_NO_UNROLL
  for (int i = warp; i < count; i += Block::size() / kWarp) {
    const Put put = put_of(i);
    if (put.to == Put::kNowhere) continue;
    const int process = control.epoch.processes[put.to];
    if (put.bytes > 0 && !mapped_target(control, put)) {
      nvshmemx_putmem_signal_nbi_warp(put.target, put.source, put.bytes, put.signal, put.increase,
                                      NVSHMEM_SIGNAL_ADD, process);
    } else if (lane == 0) {
      nvshmemx_signal_op(put.signal, put.increase, NVSHMEM_SIGNAL_ADD, process);
    }
    __syncwarp();
  }
  return -1;
}

JAX_EP_DEVICE uint64_t Transport::peek_signal(uint64_t* signal) {
  return nvshmem_signal_fetch(signal);
}

// NVSHMEM promises that a put's data has arrived only to those who see its signal through a test
// or a wait, and its waits have no deadline. How it keeps the promise depends on the version and
// the transport: 3.4.5's test does not flush the NIC's writes under IBGDA, and with the proxy
// 3.5.19's flushes only if this rank has posted something since the last flush.
JAX_EP_DEVICE void Transport::acquire_signal(uint64_t* signal) {
  nvshmem_uint64_test(signal, NVSHMEM_CMP_NE, 0);
  // This load makes the test an acquire, which pairs with the put.
  Atomics::load_acquire(signal);
}

}  // namespace jax_ep
