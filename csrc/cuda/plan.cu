// Planning on the GPU: one kernel for a small plan, and one for each phase of planning.h.
#include "csrc/cuda/launch.h"
#include "csrc/cuda/team.cuh"
#include "csrc/planning.h"
#include "csrc/small_plan.h"

namespace jax_ep::gpu {
namespace {

__global__ void __launch_bounds__(kThreads)
    jax_ep_plan_small(const __grid_constant__ Group group, const __grid_constant__ PlanCall call) {
  run_small_plan<Team>(group, blockIdx.x, call);
}

// The warps of a block take their places in turn.
__device__ __forceinline__ int take_place_in_turn(int* counts, int row, int choices) {
  const unsigned alike = __match_any_sync(kAllLanes, row);
  int place = 0;
  for (int turn = 0; turn * kWarp < choices; ++turn) {
    if (turn == warp()) place = take_place(counts, row, alike);
    __syncthreads();
  }
  return place;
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
    const int place = take_place_in_turn(counts, row, lesser(kPiece, choices - piece * kPiece));
    if (i < choices) area.tickets[i] = issue_ticket(call, i, row, place);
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

}  // namespace

void preload_plan() {
  preload(jax_ep_plan_small);
  preload(jax_ep_plan_number);
  preload(jax_ep_plan_lay_out);
  preload(jax_ep_plan_assign);
}

}  // namespace jax_ep::gpu

namespace jax_ep::backend {

using namespace gpu;

void small_plan(const Group& group, const PlanCall& call, Stream stream) {
  launch(jax_ep_plan_small, call.channels, kThreads, stream, group, call);
}

void number_choices(const Group& group, const PlanCall& call, Stream stream) {
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  launch(jax_ep_plan_number, lesser(pieces, group.layout.channels), kPiece, stream, group, call);
}

void finish_plan(const Group& group, const PlanCall& call, Stream stream) {
  launch(jax_ep_plan_lay_out, 1, kThreads, stream, group, call);
  launch(jax_ep_plan_assign, group.layout.channels, kThreads, stream, group, call);
}

}  // namespace jax_ep::backend
