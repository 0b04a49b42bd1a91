// The dispatch kernel, which is compiled once for each way to stage tokens and to make rows of
// them. ops/dispatch.h has its body.
#include "csrc/cuda/arithmetic.cuh"
#include "csrc/cuda/kernels.cuh"

namespace jax_ep::gpu {
namespace {

template <class Stager, class RowMaker>
struct RowOps : Stager, RowMaker {};

template <class Stager, class RowMaker>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_dispatch(const __grid_constant__ Comm comm, const __grid_constant__ DispatchCall call,
                    const __grid_constant__ PlanCall small) {
  run_dispatch<RowOps<Stager, RowMaker>>(comm, blockIdx.x, call, small);
}

using Kernel = void (*)(Comm, DispatchCall, PlanCall);

enum class Rows { kWeighted, kWeightGrads, kQuantized, kRestored };

Kernel choose_kernel(Element element, Rows rows) {
  if (element == Element::kByte) return jax_ep_dispatch<CopyStager, CopiedRows>;
  return with_float(element, [&](auto tag) -> Kernel {
    using T = typename decltype(tag)::Type;
    if (rows == Rows::kWeightGrads) return jax_ep_dispatch<CopyStager, WeightGradRows<T>>;
    if (rows == Rows::kQuantized) return jax_ep_dispatch<CastStager<T>, CopiedRows>;
    if (rows == Rows::kRestored) return jax_ep_dispatch<CastStager<T>, WeightedRows<T, Scaled>>;
    return jax_ep_dispatch<CopyStager, WeightedRows<T, Floats<T>>>;
  });
}

}  // namespace

void preload_dispatch() {
  for (Element element :
       {Element::kByte, Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (Rows rows : {Rows::kWeighted, Rows::kWeightGrads, Rows::kQuantized, Rows::kRestored}) {
      preload(choose_kernel(element, rows));
    }
  }
}

}  // namespace jax_ep::gpu

void jax_ep::backend::dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small,
                               Stream stream) {
  using gpu::Rows;
  const Rows rows = call.wants_weight_grads ? Rows::kWeightGrads
                    : call.quantize         ? Rows::kQuantized
                    : call.fp8.block        ? Rows::kRestored
                                            : Rows::kWeighted;
  gpu::launch(gpu::choose_kernel(call.element, rows),
              small.channels ? small.channels : comm.layout.channels, stream, comm, call, small);
}
