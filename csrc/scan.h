// Loops over a range that threads share out.
#pragma once

#include "csrc/portable.h"

namespace jax_ep {

// Calls `use(i)` for i < size. A thread gets the same ones each time.
template <class Team, class Use>
JAX_EP_WORKER void team_for(int size, Use use) {
  JAX_EP_ROLLED
  for (int i = Team::thread(); i < size; i += Team::size()) use(i);
}

// The sum over i < size of term(i), for every thread.
template <class Team, class Term>
JAX_EP_WORKER int team_sum(int size, Term term) {
  int mine = 0, total = 0;
  team_for<Team>(size, [&](int i) { mine += term(i); });
  Team::exclusive_sum(mine, total);
  return total;
}

// Calls `use(i, the sum of the terms before i)` for i < size, and returns the sum of all. A thread
// takes kRun terms at a time, so that their loads are in flight together.
template <class Team, int kRun, class Term, class Use>
JAX_EP_WORKER int team_scan(int size, Term term, Use use) {
  int carry = 0;
  JAX_EP_ROLLED
  for (int start = 0; start < size; start += kRun * Team::size()) {
    const int first = start + kRun * Team::thread();
    int terms[kRun], mine = 0, total = 0;
    for (int j = 0; j < kRun; ++j) terms[j] = first + j < size ? term(first + j) : 0;
    for (int j = 0; j < kRun; ++j) mine += terms[j];
    int before = carry + Team::exclusive_sum(mine, total);
    for (int j = 0; j < kRun; ++j) {
      if (first + j < size) use(first + j, before);
      before += terms[j];
    }
    carry += total;
  }
  return carry;
}

// `store(i, map(i, load(i)))` for i < size, as thread `thread` of `threads`. It takes kRun at a
// time, stage by stage, so that their loads are in flight together.
template <int kRun, class Load, class Map, class Store>
JAX_EP_WORKER void map_in_runs(int size, int thread, int threads, Load load, Map map, Store store) {
  for (int64_t first = thread; first < size; first += int64_t{kRun} * threads) {
    const auto for_each = [&](auto use) {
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
