// The dispatch kernel for one node, which is compiled once for each way to stage tokens and to make
// rows of them. ops/dispatch.h has its body.
#include "csrc/cuda/dispatch_kernels.cuh"

namespace jax_ep::gpu {
namespace {

template <class Stager, class RowMaker>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_dispatch(const __grid_constant__ Comm comm, const __grid_constant__ DispatchCall call,
                    const __grid_constant__ PlanCall small) {
  run_dispatch<RowOps<Stager, RowMaker>>(comm, blockIdx.x, call, small);
}

DispatchKernel choose_kernel(Element element, Rows rows) {
  return with_any_row_ops(element, rows, [](auto stager, auto row_maker) -> DispatchKernel {
    return jax_ep_dispatch<decltype(stager), decltype(row_maker)>;
  });
}

}  // namespace

void preload_dispatch() { preload_all(choose_kernel); }

}  // namespace jax_ep::gpu

void jax_ep::backend::dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small,
                               Stream stream) {
  gpu::launch(gpu::choose_kernel(call.element, gpu::kind_of_rows(call)), call.channels, stream,
              comm, call, small);
}
