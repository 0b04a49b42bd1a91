// The host's side of the transport through NVSHMEM.
#include <cuda.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include "csrc/cuda/launch.h"
#include "csrc/transport/heap.h"
#include "csrc/transport/transport.h"

namespace jax_ep {

// NVSHMEM keeps its own state, for the whole process.
std::unique_ptr<TransportState> TransportState::open(std::byte*, int64_t, int, const Topology&, int,
                                                     const std::function<std::byte*(int)>&) {
  return nullptr;
}

namespace heap {
namespace {

// NVSHMEM's start can report success and have failed, so the callers also check its status.
void require(bool has_started) {
  if (!has_started) throw std::runtime_error("NVSHMEM did not start");
}

bool is_running() { return nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED; }

auto read_device_state() {
  decltype(nvshmemi_device_state_d) state;
  gpu::check(cudaMemcpyFromSymbol(&state, nvshmemi_device_state_d, sizeof(state)),
             "reading NVSHMEM's device state");
  return state;
}

// NVSHMEM calls itself initialized before it has made its teams, and 3.4.5 hides their errors,
// after which its heap is gone. The counters of its barriers are among the last things that it puts
// into the heap.
bool has_teams() {
  cudaPointerAttributes counters{};
  const cudaError_t status = cudaPointerGetAttributes(&counters, read_device_state().sync_counter);
  return status == cudaSuccess && counters.type != cudaMemoryTypeUnregistered;
}

// No public call tells which transport NVSHMEM has taken, so these read the field on which its
// device code branches. Later versions have renamed it, hence the two overloads. Reading it is
// safe, because the module runs only with the version that it was built with.
template <class State>
auto bypasses_proxy(const State& state, int) -> decltype(state.selected_device_transport, true) {
  return state.selected_device_transport != 0;
}
template <class State>
bool bypasses_proxy(const State& state, long) {
  return state.ibgda_is_initialized;
}

}  // namespace

std::string make_unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  require(nvshmemx_get_uniqueid(&id) == 0);
  return std::string(reinterpret_cast<const char*>(&id), sizeof(id));
}

void start(int device, const std::string& unique_id, int process, int processes) {
  gpu::use(device);  // NVSHMEM takes the thread's current device.
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  unique_id.copy(reinterpret_cast<char*>(&id), sizeof(id));
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  require(nvshmemx_set_attr_uniqueid_args(process, processes, &id, &attributes) == 0);
  // The host library is started by itself first, because that call returns its errors.
  require(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0 &&
          is_running());
  if (nvshmem_my_pe() != process || nvshmem_n_pes() != processes) {
    throw std::runtime_error("another library has started NVSHMEM, with other ranks than JAX's");
  }
  // With the host library up, this only hands it the device state that is linked into this module.
  nvshmem_init();
  require(is_running());
  if (!has_teams()) throw std::runtime_error("NVSHMEM could not put its teams into its heap");
}

bool is_gpu_initiated(int device) {
  gpu::use(device);
  return bypasses_proxy(read_device_state(), 0);
}

// NVSHMEM decides by these two attributes. CUDA's runtime API lacks them, so we ask the driver.
bool can_grow(int device) {
  gpu::use(device);
  decltype(&cuDeviceGetAttribute) get = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion(
                 "cuDeviceGetAttribute", reinterpret_cast<void**>(&get), 12000, cudaEnableDefault),
             "asking the driver");
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    return get(&value, attribute, device) == CUDA_SUCCESS && value;
  };
  return has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
         has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
}

int64_t free_bytes(int device) {
  gpu::use(device);
  size_t free = 0, total = 0;
  gpu::check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return free;
}

uintptr_t allocate(int device, int64_t bytes) {
  gpu::use(device);
  return reinterpret_cast<uintptr_t>(nvshmem_align(kAlignment, bytes));
}

void release(int device, uintptr_t data) {
  gpu::use(device);
  nvshmem_free(reinterpret_cast<void*>(data));
}

uintptr_t peer(uintptr_t data, int process) {
  return reinterpret_cast<uintptr_t>(nvshmem_ptr(reinterpret_cast<void*>(data), process));
}

}  // namespace heap
}  // namespace jax_ep
