// The kernels that serve every kind of group: the link checks, the entry barrier and the maximum.
#include "csrc/cuda/block.cuh"
#include "csrc/cuda/kernels.cuh"
#include "csrc/ops/link_check.h"
#include "csrc/recovery/entry_barrier.h"

namespace jax_ep::gpu {
namespace {

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_check_links(const __grid_constant__ Comm comm, LinkCheckCall call) {
  run_link_check(comm, blockIdx.x, call);
}

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_entry_barrier(const __grid_constant__ Comm comm, const __grid_constant__ MaxCall call) {
  EntryBarrier(comm, call).run();
}

__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_max(const __grid_constant__ Comm comm, const __grid_constant__ MaxCall call) {
  run_all_reduce_max(comm, call);
}

}  // namespace

void preload_checks() {
  preload(jax_ep_check_links);
  preload(jax_ep_entry_barrier);
  preload(jax_ep_max);
}

}  // namespace jax_ep::gpu

namespace jax_ep::backend {

using namespace gpu;

const bool kIsAsynchronous = true;

void check_links(int device, const Comm& comm, const LinkCheckCall& call) {
  use(device);
  launch(jax_ep_check_links, call.channels, nullptr, comm, call);
  synchronize(device);
}

void entry_barrier(const Comm& comm, const MaxCall& call, Stream stream) {
  launch(jax_ep_entry_barrier, 1, stream, comm, call);
}

void all_reduce_max(const Comm& comm, const MaxCall& call, Stream stream) {
  launch(jax_ep_max, 1, stream, comm, call);
}

}  // namespace jax_ep::backend
