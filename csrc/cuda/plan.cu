// Planning on the GPU: one kernel for each phase of planning.h.
#include "csrc/cuda/launch.h"
#include "csrc/cuda/team.cuh"
#include "csrc/dispatching.h"
#include "csrc/planning.h"

namespace jax_ep::gpu {
namespace {

// Gives a choice its place among those of its piece with the same `row`, in the order of the
// threads: the warps take turns to advance the counts.
__device__ __forceinline__ int take_place(int* counts, int row, int choices) {
  const unsigned alike = __match_any_sync(kAllLanes, row);
  const int leader = __ffs(alike) - 1;
  int before = 0;
  for (int turn = 0; turn * kWarp < choices; ++turn) {
    if (turn == threadIdx.x / kWarp && lane() == leader && row >= 0) {
      before = counts[row];
      counts[row] = before + __popc(alike);
    }
    __syncthreads();
  }
  return __shfl_sync(kAllLanes, before, leader) + __popc(alike & ((1u << lane()) - 1));
}

// A block numbers a piece, one choice a thread.
__global__ void __launch_bounds__(kPiece)
    jax_ep_plan_number(const __grid_constant__ Group group, const __grid_constant__ PlanCall call) {
  __shared__ int counts[kMaxExperts + 1];
  if (blockIdx.x == 0) begin_plan<Block<kPiece>>(group, call);
  if (!Block<kPiece>::all(is_usable(*group.control))) return;
  const PlanArea area = own_plan_area(group, call);
  const int choices = call.routing.tokens * call.routing.top_k;
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  for (int piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
    const int i = piece * kPiece + threadIdx.x;
    const int row = i < choices ? count_row(call.ids[i], call.experts) : -1;
    for (int e = threadIdx.x; e <= call.experts; e += kPiece) counts[e] = 0;
    __syncthreads();
    const int place = take_place(counts, row, lesser(kPiece, choices - piece * kPiece));
    if (i < choices) issue_ticket(call, area, i, row, place);
    // A thread reads only the counts that it will zero for the next piece.
    for (int e = threadIdx.x; e <= call.experts; e += kPiece) {
      area.counts[e * pieces + piece] = counts[e];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    jax_ep_plan_lay_out(const __grid_constant__ Group group,
                        const __grid_constant__ PlanCall call) {
  lay_out_rows<Team>(group, call);
}

__global__ void __launch_bounds__(kThreads)
    jax_ep_plan_assign(const __grid_constant__ Group group, const __grid_constant__ PlanCall call) {
  assign_rows(group, call, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

void number_choices(const Group& group, const PlanCall& call, backend::Stream stream) {
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  launch(jax_ep_plan_number, lesser(pieces, group.layout.channels), kPiece, stream, group, call);
}

void finish_plan(const Group& group, const PlanCall& call, backend::Stream stream) {
  launch(jax_ep_plan_lay_out, 1, kThreads, stream, group, call);
  launch(jax_ep_plan_assign, group.layout.channels, kThreads, stream, group, call);
}

}  // namespace

void preload_plan() {
  preload(jax_ep_plan_number);
  preload(jax_ep_plan_lay_out);
  preload(jax_ep_plan_assign);
}

}  // namespace jax_ep::gpu

namespace jax_ep::backend {

void plan(const Group& group, const PlanCall& call, Stream stream) {
  gpu::number_choices(group, call, stream);
  gpu::finish_plan(group, call, stream);
}

void plan_and_dispatch(const Group& group, const PlanCall& plan, const DispatchCall& dispatch,
                       Stream stream) {
  gpu::number_choices(group, plan, stream);
  gpu::dispatch_part(group, dispatch, Part::kAhead, stream);
  gpu::finish_plan(group, plan, stream);
  gpu::dispatch_part(group, dispatch, Part::kRest, stream);
}

}  // namespace jax_ep::backend
