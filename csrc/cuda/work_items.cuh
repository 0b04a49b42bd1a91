// Turns a tile of a call in one node into a `WorkList`, and deals a list's work to the warps.
#pragma once

#include "csrc/cuda/block.cuh"
#include "csrc/ops/work_list.h"

namespace jax_ep::gpu {

// A few lanes of a warp, which list one token's entries together. The whole warp calls each method.
template <class List>
class TokenLanes {
 public:
  using Entry = std::remove_extent_t<decltype(List::entries)>;

  WorkItem item;  // All the lanes have the same.

  __device__ __forceinline__ TokenLanes(WorkItem item, int lanes)
      : item(item),
        lanes_(lanes),
        own_(lane() & (lanes - 1)),
        mask_((kAllLanes >> (kWarp - lanes)) << (lane() - own_)) {}

  __device__ __forceinline__ bool is_leader() const { return own_ == 0 && item.token.source >= 0; }

  // Calls `find(i, entry)` for each i < candidates, and appends the entry if that returns true.
  template <class Find>
  __device__ __forceinline__ void append(int candidates, Find find) {
    JAX_EP_NO_UNROLL
    for (int i = own_; i - own_ < candidates; i += lanes_) {
      Entry entry;
      const bool is_found = item.token.source >= 0 && i < candidates && find(i, entry);
      const unsigned found = __ballot_sync(kAllLanes, is_found) & mask_;
      const int index = item.first + item.size + __popc(found & lanes_before());
      if (is_found) {
        List::get().entries[index] = entry;
        List::get().choices[index] = i;
      }
      item.size += __popc(found);
    }
  }

  // Appends `entry_of(row, weight)` for each of the token's rows on this rank, in the order
  // of its choices.
  template <class Call, class SomeStep, class EntryOf>
  __device__ __forceinline__ void append_rows(const Call& call, const SomeStep& step,
                                              EntryOf entry_of) {
    const Routing& routing = call.routing;
    const TokenOfRank token = item.token;
    append(routing.top_k, [&](int k, Entry& entry) {
      const int32_t row = routing.row_of[routing.choice(token.source, step.token(token.i)) + k];
      const float weight = call.weighted ? weights_of(call, step, token.source, token.i)[k] : 1.0f;
      entry = entry_of(row, weight);
      return routing.is_row(row);
    });
  }

 private:
  const int lanes_, own_;
  const unsigned mask_;
};

// Lists the range's tokens, as many at a time as fit, and calls `work(list)` on the whole block for
// each such batch. It ends with no barrier, so a warp that runs out of work goes on at once.
//
// `append(lanes)` appends at most `most` entries of a token, and is fastest if each of its `append`
// calls has at most `at_once` candidates. One thread then calls `prepare(item)`, which sets
// `item.peer` and says whether there is work. No result depends on the order of the items.
template <class List, class Append, class Prepare, class Work>
__device__ __forceinline__ void for_each_list(TokenRange range, int most, int at_once,
                                              Append append, Prepare prepare, Work work) {
  List& list = List::get();
  const int batch = min(list.kItems, divide_small(list.kEntries, most).quotient);
  const int shift = min(32 - __clz(at_once - 1), 5);  // A token takes 2^shift lanes.
  JAX_EP_NO_UNROLL
  for (int first = 0; first < range.size(); first += batch) {
    const int count = min(batch, range.size() - first);
    __syncthreads();  // Other warps may still be working on the last list.
    if (threadIdx.x == 0) list.size = list.tasks_taken = 0;
    __syncthreads();
    JAX_EP_NO_UNROLL
    for (int start = warp() * kWarp; start >> shift < count; start += kThreads) {
      const int index = (start + lane()) >> shift;
      TokenOfRank token = range.at(first + min(index, count - 1));
      if (index >= count) token.source = -1;
      TokenLanes<List> lanes({nullptr, token, static_cast<int16_t>(index * most), 0}, 1 << shift);
      append(lanes);
      __syncwarp();  // `prepare` may read the entries that other lanes have written.
      if (lanes.is_leader() && prepare(lanes.item)) {
        list.items[atomicAdd(&list.size, 1)] = lanes.item;
      }
    }
    __syncthreads();
    work(list);
  }
}

// Whether the blocks prefetch far ahead, which speeds up a large call on few SMs. The rows that
// many SMs would prefetch do not fit the L2 cache, and a small call has too little work ahead.
__device__ __forceinline__ bool looks_ahead(const Step& step) {
  constexpr int kMostChannels = 32, kLeastTokens = 8;
  return step.channel.layout().channels <= kMostChannels && step.tokens.size >= kLeastTokens;
}

// One warp calls `work(index, part)` for each index < `size` and part < `parts`. Warps take these
// tasks as they become free, by counting in `taken`, which must be 0. The first warp is the last to
// get a task, because it also sends the block's signals and closes the plan.
template <class Work>
__device__ __forceinline__ void for_each_task(int size, int parts, int& taken, Work work) {
  const int tasks = size * parts;
  for (int task = kWarps - 1 - warp(); task < tasks;) {
    const auto [index, part] = divide(task, parts);
    work(index, part);
    if (tasks <= kWarps) return;
    if (lane() == 0) task = kWarps + atomicAdd(&taken, 1);
    task = __shfl_sync(kAllLanes, task, 0);
  }
}

}  // namespace jax_ep::gpu
