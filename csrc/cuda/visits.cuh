// Turns a tile into work for the warps. A visit is one token of one rank, with its rows here.
#pragma once

#include "csrc/cuda/team.cuh"
#include "csrc/step.h"

namespace jax_ep::gpu {

struct Visit {
  std::byte* peer;  // Where the token lies or goes; the mover chooses it.
  int16_t source;
  int16_t i;      // The token, within the tile.
  int16_t entry;  // The first of its `rows` entries in the list.
  int16_t rows;
};

struct VisitList {
  static constexpr int kEntries = 2048;
  static constexpr int kVisits = 512;
  static_assert(kEntries >= kMaxTopK && kVisits <= kThreads);

  int size;
  int next_item;
  Visit visits[kVisits];
  int32_t row[kEntries];
  float weight[kEntries];
  uint8_t choice[kEntries];
};

__device__ __forceinline__ VisitList& visit_list() { return workspace<VisitList>(); }

// `count` ranks, from `first` on and round. Neighbouring pairs differ in rank, so that the warps of
// a block use all the links at once.
struct Sources {
  int first, count;

  __device__ int source(const Step<Team>& step, int pair) const {
    const int rank = first + pair % count, ranks = step.channel.layout().ranks;
    return rank < ranks ? rank : rank - ranks;
  }
  __device__ int token(int pair) const { return pair / count; }
};

// Reads the rows and weights of `pairs` (source, token) pairs, one choice a thread.
template <class Call>
__device__ __forceinline__ void load_entries(const Call& call, const Step<Team>& step,
                                             Sources sources, int first, int pairs) {
  VisitList& list = visit_list();
  const Routing& routing = call.routing;
  for (int entry = threadIdx.x; entry < pairs * routing.top_k; entry += kThreads) {
    const int pair = first + entry / routing.top_k, k = entry % routing.top_k;
    const int source = sources.source(step, pair), i = sources.token(pair);
    const int32_t row = __ldcg(routing.row_of + routing.choice(source, step.token(i)) + k);
    list.weight[entry] = call.weighted ? __ldcg(step.weights(call, source, i) + k) : 1.0f;
    list.row[entry] = row;
  }
}

// Moves a pair's real rows to the front of its entries, in the order of the choices.
__device__ __forceinline__ int compact_entries(const Routing& routing, int entry) {
  VisitList& list = visit_list();
  int rows = 0;
  for (int k = 0; k < routing.top_k; ++k) {
    if (!routing.is_row(list.row[entry + k])) continue;
    list.row[entry + rows] = list.row[entry + k];
    list.weight[entry + rows] = list.weight[entry + k];
    list.choice[entry + rows++] = k;
  }
  return rows;
}

// One thread calls `admit(visit)` for each pair; it sets `visit.peer` and says whether there is
// work. Then one warp calls `work(visit, part)` for each part < `parts` of each admitted visit.
// Warps take items as they become free; no result depends on which takes which.
template <class Call, class Admit, class Work>
__device__ __forceinline__ void for_each_visit(const Call& call, const Step<Team>& step,
                                               Sources sources, int parts, Admit admit, Work work) {
  VisitList& list = visit_list();
  const int top_k = call.routing.top_k, all_pairs = sources.count * step.tile.tokens;
  const int batch = lesser(VisitList::kVisits, VisitList::kEntries / top_k);
  for (int first = 0; first < all_pairs; first += batch) {
    const int pairs = lesser(batch, all_pairs - first);
    if (threadIdx.x == 0) list.size = list.next_item = 0;
    load_entries(call, step, sources, first, pairs);
    __syncthreads();
    if (const int p = threadIdx.x; p < pairs) {
      Visit visit;
      visit.source = sources.source(step, first + p);
      visit.i = sources.token(first + p);
      visit.entry = p * top_k;
      visit.rows = compact_entries(call.routing, visit.entry);
      if (admit(visit)) list.visits[atomicAdd(&list.size, 1)] = visit;
    }
    __syncthreads();
    for (const int items = list.size * parts;;) {
      int item = 0;
      if (lane() == 0) item = atomicAdd(&list.next_item, 1);
      item = __shfl_sync(kAllLanes, item, 0);
      if (item >= items) break;
      work(list.visits[item / parts], item % parts);
    }
    __syncthreads();
  }
}

}  // namespace jax_ep::gpu
