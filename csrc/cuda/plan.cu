// The kernels that plan in one node.
#include "csrc/cuda/block.cuh"
#include "csrc/cuda/kernels.cuh"
#include "csrc/ops/large_plan.h"
#include "csrc/ops/small_plan.h"

namespace jax_ep::gpu {
namespace {

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_plan_small(const __grid_constant__ Comm comm, const __grid_constant__ PlanCall call) {
  run_small_plan(comm, blockIdx.x, call);
}

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_plan_count(const __grid_constant__ Comm comm, const __grid_constant__ PlanCall call) {
  count_choices(comm, call, blockIdx.x, gridDim.x);
}

__global__ void __launch_bounds__(kThreads)
    jax_ep_plan_lay_out(const __grid_constant__ Comm comm, const __grid_constant__ PlanCall call) {
  lay_out_rows(comm, call);
}

__global__ void __launch_bounds__(kThreads)
    jax_ep_plan_assign(const __grid_constant__ Comm comm, const __grid_constant__ PlanCall call) {
  assign_rows(comm, call, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

}  // namespace

void preload_plan() {
  preload(jax_ep_plan_small);
  preload(jax_ep_plan_count);
  preload(jax_ep_plan_lay_out);
  preload(jax_ep_plan_assign);
}

}  // namespace jax_ep::gpu

namespace jax_ep::backend {

using namespace gpu;

void small_plan(const Comm& comm, const PlanCall& call, Stream stream) {
  launch(jax_ep_plan_small, call.channels, stream, comm, call);
}

void large_plan(const Comm& comm, const PlanCall& call, Stream stream) {
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  launch(jax_ep_plan_count, min(pieces, comm.layout.channels), stream, comm, call);
  launch(jax_ep_plan_lay_out, 1, stream, comm, call);
  launch(jax_ep_plan_assign, comm.layout.channels, stream, comm, call);
}

}  // namespace jax_ep::backend
