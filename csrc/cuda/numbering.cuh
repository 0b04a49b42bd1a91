// Gives each item its place among the items of its row.
#pragma once

#include "csrc/cuda/block.cuh"
#include "csrc/limits.h"

namespace jax_ep::gpu {

// The place of this lane's item among those that the warp has counted in `counts[row]`, in the
// order of the lanes. An item of row -1 is not counted.
template <class Count>
__device__ __forceinline__ int take_place(Count* counts, int row, unsigned alike) {
  const int before = row < 0 ? 0 : counts[row];
  __syncwarp();
  const int earlier = __popc(alike & ((1u << lane()) - 1));
  if (row >= 0 && earlier == 0) counts[row] = before + __popc(alike);
  __syncwarp();
  return before + earlier;
}

struct Numbering {
  // For a small plan's `size` items, of which item i is in `row(i)`, below `rows`. Calls
  // `total(row, its items)` for each row, and `use(j, row, place)` for the items `item(j)`, with j
  // below `chosen`.
  //
  // Each warp numbers a run of the items by itself. The counts of the warps before it are then
  // added.
  template <class Row, class Total, class Chosen, class Use>
  __device__ __forceinline__ static void number(int size, int rows, Row row, Total total,
                                                int chosen, Chosen item, Use use) {
    constexpr int kRounds = kSmallChoices / kThreads, kStride = kSmallExperts + 8;
    struct Memory {
      uint16_t counts[kWarps][kStride];
      uint16_t places[kSmallChoices];
    };
    Memory& memory = workspace<Memory>();
    const int rounds = ceil_div(size, kThreads), first = warp() * rounds * kWarp + lane();

    int mine[kRounds];
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      mine[r] = r < rounds && first + r * kWarp < size ? row(first + r * kWarp) : -1;
    }
    uint16_t* counts = memory.counts[warp()];
    for (int i = lane(); i * 8 < rows; i += kWarp) reinterpret_cast<uint4*>(counts)[i] = {};
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (r >= rounds) break;
      const unsigned alike = __match_any_sync(kAllLanes, mine[r]);
      memory.places[first + r * kWarp] = take_place(counts, mine[r], alike);
    }
    __syncthreads();

    for (int r = threadIdx.x; r < rows; r += kThreads) {
      int each[kWarps], before = 0;
      for (int w = 0; w < kWarps; ++w) each[w] = memory.counts[w][r];
      for (int w = 0; w < kWarps; before += each[w++]) memory.counts[w][r] = before;
      total(r, before);
    }
    __syncthreads();

    for (int j = threadIdx.x; j < chosen; j += kThreads) {
      const int i = item(j), r = row(i);
      use(j, r, r < 0 ? 0 : memory.counts[i / (rounds * kWarp)][r] + memory.places[i]);
    }
    __syncthreads();
  }
};

}  // namespace jax_ep::gpu
