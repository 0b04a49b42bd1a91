// The kernels that move no rows: the gate, a small plan, and each phase of planning.h.
#include "csrc/cuda/launch.h"
#include "csrc/cuda/team.cuh"
#include "csrc/gate.h"
#include "csrc/planning.h"
#include "csrc/small_plan.h"

namespace jax_ep::gpu {
namespace {

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_gate(const __grid_constant__ Group group, const __grid_constant__ GateCall call) {
  Gate<Team>(group, call).pass();
}

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_plan_small(const __grid_constant__ Group group, const __grid_constant__ PlanCall call) {
  run_small_plan<Team>(group, blockIdx.x, call);
}

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_plan_number(const __grid_constant__ Group group, const __grid_constant__ PlanCall call) {
  number_choices<Team>(group, call, blockIdx.x, gridDim.x);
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
  preload(jax_ep_gate);
  preload(jax_ep_plan_small);
  preload(jax_ep_plan_number);
  preload(jax_ep_plan_lay_out);
  preload(jax_ep_plan_assign);
}

}  // namespace jax_ep::gpu

namespace jax_ep::backend {

using namespace gpu;

void gate(const Group& group, const GateCall& call, Stream stream) {
  launch(jax_ep_gate, 1, kThreads, stream, group, call);
}

void small_plan(const Group& group, const PlanCall& call, Stream stream) {
  launch(jax_ep_plan_small, call.channels, kThreads, stream, group, call);
}

void number_choices(const Group& group, const PlanCall& call, Stream stream) {
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  launch(jax_ep_plan_number, lesser(pieces, group.layout.channels), kThreads, stream, group, call);
}

void finish_plan(const Group& group, const PlanCall& call, Stream stream) {
  launch(jax_ep_plan_lay_out, 1, kThreads, stream, group, call);
  launch(jax_ep_plan_assign, group.layout.channels, kThreads, stream, group, call);
}

}  // namespace jax_ep::backend
