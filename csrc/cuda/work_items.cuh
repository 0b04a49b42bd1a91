// Turns a tile into work for the warps. A work item is one token of one rank, with its rows here.
#pragma once

#include "csrc/cuda/block.cuh"
#include "csrc/protocol/step.h"

namespace jax_ep::gpu {

struct WorkItem {
  std::byte* peer;  // Where the token is pulled from, or its sum is pushed to.
  int16_t source;
  int16_t i;      // The token's index within the tile.
  int16_t entry;  // Where its `rows` entries begin in the arrays of `WorkList`.
  int16_t rows;
};

struct WorkList {
  static constexpr int kEntries = 1024;
  static constexpr int kItems = 256;
  static_assert(kEntries >= kMaxTopK);

  int size;
  int next_task;
  WorkItem items[kItems];
  int32_t row[kEntries];
  float weight[kEntries];
  uint8_t choice[kEntries];
};

__device__ __forceinline__ WorkList& work_list() { return workspace<WorkList>(); }

// A run of `count` ranks that starts at `first` and wraps round. Consecutive (rank, token) pairs
// differ in their rank, so that the warps of a block use all the links at once.
struct Sources {
  int first, count;

  __device__ int source(const Step& step, int pair) const {
    const int rank = first + pair % count, ranks = step.channel.layout().ranks;
    return rank < ranks ? rank : rank - ranks;
  }
  __device__ int token(int pair) const { return pair / count; }
};

// Fills the work list from `pairs` (rank, token) pairs, starting at `first`. It lists each pair's
// rows in the order of its choices, and adds an item if the pair has work. A pair takes as many
// lanes as it has choices, rounded up to a power of two.
template <class Call, class Prepare>
__device__ __forceinline__ void list_items(const Call& call, const Step& step, Sources sources,
                                           int first, int pairs, Prepare prepare) {
  WorkList& list = work_list();
  const Routing& routing = call.routing;
  const int shift = min(32 - __clz(routing.top_k - 1), 5), lanes = 1 << shift;
  const int own = lane() & (lanes - 1);
  const unsigned same_pair = (kAllLanes >> (kWarp - lanes)) << (lane() - own);
  JAX_EP_NO_UNROLL
  for (int start = warp() * kWarp; start >> shift < pairs; start += kThreads) {
    const int p = (start + lane()) >> shift;
    WorkItem item{nullptr, static_cast<int16_t>(sources.source(step, first + p)),
                  static_cast<int16_t>(sources.token(first + p)),
                  static_cast<int16_t>(p * routing.top_k), 0};
    const int32_t* rows = routing.row_of + routing.choice(item.source, step.token(item.i));
    JAX_EP_NO_UNROLL
    for (int k = own; k - own < routing.top_k; k += lanes) {
      const bool is_choice = p < pairs && k < routing.top_k;
      const int32_t row = is_choice ? rows[k] : -1;
      const float weight =
          is_choice && call.weighted ? step.weights(call, item.source, item.i)[k] : 1.0f;
      const unsigned real = __ballot_sync(kAllLanes, routing.is_row(row)) & same_pair;
      if (routing.is_row(row)) {
        const int entry = item.entry + item.rows + __popc(real & lanes_before());
        list.row[entry] = row;
        list.weight[entry] = weight;
        list.choice[entry] = k;
      }
      item.rows += __popc(real);
    }
    if (own == 0 && p < pairs && prepare(item)) list.items[atomicAdd(&list.size, 1)] = item;
  }
}

// One thread calls `prepare(item)` for each pair, which sets `item.peer` and says whether there is
// work. Then one warp calls `work(item, part)` for each part < `parts` of each such item. Warps
// take these tasks as they become free, and no result depends on which takes which. Once all are
// done, one warp calls `finish(item)` for each item, if that is given.
template <class Call, class Prepare, class Work, class... Finish>
__device__ __forceinline__ void for_each_item(const Call& call, const Step& step, Sources sources,
                                              int parts, Prepare prepare, Work work,
                                              Finish... finish) {
  WorkList& list = work_list();
  const int all_pairs = sources.count * step.tile.tokens;
  const int batch =
      min(WorkList::kItems, WorkList::kEntries >> (32 - __clz(call.routing.top_k - 1)));
  for (int first = 0; first < all_pairs; first += batch) {
    if (threadIdx.x == 0) {
      list.size = 0;
      list.next_task = kWarps;
    }
    __syncthreads();
    list_items(call, step, sources, first, min(batch, all_pairs - first), prepare);
    __syncthreads();
    for (int task = warp(), tasks = list.size * parts; task < tasks;) {
      work(list.items[task / parts], task % parts);
      if (lane() == 0) task = atomicAdd(&list.next_task, 1);
      task = __shfl_sync(kAllLanes, task, 0);
    }
    __syncthreads();
    if constexpr (sizeof...(finish) > 0) {
      for (int v = warp(); v < list.size; v += kWarps) (finish(list.items[v]), ...);
      __syncthreads();
    }
  }
}

}  // namespace jax_ep::gpu
