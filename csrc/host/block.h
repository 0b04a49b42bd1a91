// protocol/block.h on the CPU, where one thread serves the channels one after another.
#pragma once

#include <chrono>
#include <thread>

#include "csrc/host/one_thread.h"
#include "csrc/transport/simulated/device.h"

namespace jax_ep {

inline uint64_t Atomics::load_acquire(uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
inline void Atomics::store_release(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline uint32_t Atomics::load_relaxed(uint32_t* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
inline uint32_t Atomics::compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value) {
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
inline void Atomics::add(uint64_t* word, uint64_t value) { *word += value; }
inline void Atomics::store_max(uint64_t* word, uint64_t value) { *word = max(*word, value); }
inline int Atomics::increment(int* word) { return ++*word; }
inline void Atomics::fence_device() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void Atomics::fence_system() { fence_device(); }

inline uint64_t Timer::now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Ranks often outnumber cores, so the peer that is awaited may need this core.
inline void Timer::back_off(uint32_t polls) {
  if (polls < 16) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(polls < 256 ? 50 : 500));
  }
}

}  // namespace jax_ep
