// Turns a tile into work for the warps. A work item is one token of one rank, with its rows here.
#pragma once

#include "csrc/cuda/block.cuh"
#include "csrc/protocol/step.h"

namespace jax_ep::gpu {

struct WorkItem {
  std::byte* peer;  // Where the token is read from, or its sum is written to.
  TokenOfRank token;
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

// Fills the work list from `count` tokens of the range, starting at `first`. It lists each token's
// rows in the order of its choices, and adds an item if the token has work. A token takes as many
// lanes as it has choices, rounded up to a power of two.
template <class Call, class SomeStep, class Prepare>
__device__ __forceinline__ void list_items(const Call& call, const SomeStep& step, TokenRange range,
                                           int first, int count, Prepare prepare) {
  WorkList& list = work_list();
  const Routing& routing = call.routing;
  const int shift = min(32 - __clz(routing.top_k - 1), 5), lanes = 1 << shift;
  const int own = lane() & (lanes - 1);
  const unsigned same_token = (kAllLanes >> (kWarp - lanes)) << (lane() - own);
  JAX_EP_NO_UNROLL
  for (int start = warp() * kWarp; start >> shift < count; start += kThreads) {
    const int index = (start + lane()) >> shift;
    const TokenOfRank token = index < count ? range.at(first + index, step.tile) : TokenOfRank{-1};
    WorkItem item{nullptr, token, static_cast<int16_t>(index * routing.top_k), 0};
    const int32_t* rows = routing.row_of + routing.choice(token.source, step.token(token.i));
    JAX_EP_NO_UNROLL
    for (int k = own; k - own < routing.top_k; k += lanes) {
      const bool is_choice = token.source >= 0 && k < routing.top_k;
      const int32_t row = is_choice ? rows[k] : -1;
      const float weight =
          is_choice && call.weighted ? weights_of(call, step, token.source, token.i)[k] : 1.0f;
      const unsigned real = __ballot_sync(kAllLanes, routing.is_row(row)) & same_token;
      if (routing.is_row(row)) {
        const int entry = item.entry + item.rows + __popc(real & lanes_before());
        list.row[entry] = row;
        list.weight[entry] = weight;
        list.choice[entry] = k;
      }
      item.rows += __popc(real);
    }
    __syncwarp();  // `prepare` may read the entries that other lanes have written.
    if (own == 0 && token.source >= 0 && prepare(item)) list.items[atomicAdd(&list.size, 1)] = item;
  }
}

// One thread calls `prepare(item)` for each token, which sets `item.peer` and says whether there is
// work. Then one warp calls `work(item, part)` for each part < `parts` of each such item. Warps
// take these tasks as they become free, and no result depends on which takes which. Once all are
// done, one warp calls `finish(item)` for each item, if that is given.
template <class Call, class SomeStep, class Prepare, class Work, class... Finish>
__device__ __forceinline__ void for_each_item(const Call& call, const SomeStep& step,
                                              TokenRange range, int parts, Prepare prepare,
                                              Work work, Finish... finish) {
  WorkList& list = work_list();
  const int batch =
      min(WorkList::kItems, WorkList::kEntries >> (32 - __clz(call.routing.top_k - 1)));
  for (int first = 0; first < range.size(); first += batch) {
    if (threadIdx.x == 0) {
      list.size = 0;
      list.next_task = kWarps;
    }
    __syncthreads();
    list_items(call, step, range, first, min(batch, range.size() - first), prepare);
    __syncthreads();
    for (int task = warp(), tasks = list.size * parts; task < tasks;) {
      const auto [item, part] = divide(task, parts);
      work(list.items[item], part);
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
