// Runs the blocks of a call across nodes, which wait for each other, on a thread each.
#pragma once

#include <future>
#include <vector>

namespace jax_ep::host {

// Calls `run(block)` for each block, and returns whether all returned true.
template <class Run>
bool run_blocks(int blocks, Run run) {
  std::vector<std::future<bool>> others;
  for (int block = 1; block < blocks; ++block) {
    others.push_back(std::async(std::launch::async, run, block));
  }
  bool ok = run(0);
  for (auto& other : others) ok &= other.get();
  return ok;
}

}  // namespace jax_ep::host
