// Loops whose iterations are shared out among threads.
#pragma once

#include "csrc/protocol/block.h"

namespace jax_ep {

// Calls `use(i)` for each i < size. A given i falls to the same thread in every such loop.
template <class Use>
JAX_EP_DEVICE void block_for(int size, Use use) {
  JAX_EP_NO_UNROLL
  for (int i = Block::thread(); i < size; i += Block::size()) use(i);
}

// Does the same, but deals from the block's last thread down. A short loop of this kind runs beside
// a short one of the other kind, in other warps.
template <class Use>
JAX_EP_DEVICE void block_for_reversed(int size, Use use) {
  JAX_EP_NO_UNROLL
  for (int i = Block::size() - 1 - Block::thread(); i < size; i += Block::size()) use(i);
}

// Does the same, but deals from the middle of the block, for a third loop beside those two.
template <class Use>
JAX_EP_DEVICE void block_for_from_middle(int size, Use use) {
  JAX_EP_NO_UNROLL
  for (int i = Block::thread() ^ Block::size() / 2; i < size; i += Block::size()) use(i);
}

// Calls `use(list, i)` for each i < `length(list)` of each of `lists` lists. They share the
// threads.
template <class Length, class Use>
JAX_EP_DEVICE void block_for_lists(int lists, Length length, Use use) {
  const int threads = max(1, divide_small(Block::size(), lists).quotient);
  block_for_reversed(lists * threads, [&](int n) {
    const auto [list, thread] = divide_small(n, threads);
    const int size = length(list);
    JAX_EP_NO_UNROLL
    for (int i = thread; i < size; i += threads) use(list, i);
  });
}

// Returns the first thread of a warp. A negative index counts from the end of the block. Tasks that
// are given to different warps wait for their loads at the same time.
JAX_EP_DEVICE int first_thread_of_warp(int index) { return index * kWarp & (Block::size() - 1); }

// Returns the sum of `term(i)` over i < size, to every thread of the block.
template <class Term>
JAX_EP_DEVICE int block_sum(int size, Term term) {
  int mine = 0, total = 0;
  block_for(size, [&](int i) { mine += term(i); });
  Block::exclusive_sum(mine, total);
  return total;
}

// Calls `use(i, the sum of the terms before i)` for i < size, and returns the sum of all. A thread
// takes kRun terms at a time, so that their loads are in flight together.
template <int kRun, class Term, class Use>
JAX_EP_DEVICE int block_scan(int size, Term term, Use use) {
  int carry = 0;
  JAX_EP_NO_UNROLL
  for (int start = 0; start < size; start += kRun * Block::size()) {
    const int first = start + kRun * Block::thread();
    int terms[kRun], mine = 0, total = 0;
    for (int j = 0; j < kRun; ++j) terms[j] = first + j < size ? term(first + j) : 0;
    for (int j = 0; j < kRun; ++j) mine += terms[j];
    int before = carry + Block::exclusive_sum(mine, total);
    for (int j = 0; j < kRun; ++j) {
      if (first + j < size) use(first + j, before);
      before += terms[j];
    }
    carry += total;
  }
  return carry;
}

// Runs `store(i, map(i, load(i)))` for each i < size, as thread `thread` of `threads`. It takes
// kRun of them through each stage together, so that their loads overlap.
template <int kRun, class Load, class Map, class Store>
JAX_EP_DEVICE void map_in_runs(int size, int thread, int threads, Load load, Map map, Store store) {
  for (int64_t first = thread; first < size; first += int64_t{kRun} * threads) {
    const auto for_each = [&](auto use) {
      JAX_EP_UNROLL
      for (int j = 0; j < kRun; ++j) {
        if (first + j * threads < size) use(j, static_cast<int>(first + j * threads));
      }
    };
    decltype(load(0)) loaded[kRun] = {};
    decltype(map(0, load(0))) mapped[kRun] = {};
    for_each([&](int j, int i) { loaded[j] = load(i); });
    for_each([&](int j, int i) { mapped[j] = map(i, loaded[j]); });
    for_each([&](int j, int i) { store(i, mapped[j]); });
  }
}

}  // namespace jax_ep
