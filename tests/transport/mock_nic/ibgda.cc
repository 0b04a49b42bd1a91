// Takes the place of IBGDA's plug-in, only to fail on one rank. It carries no messages.
//
// MOCK_IBGDA_ABSENT names a rank where it does not start, and MOCK_IBGDA_UNCONNECTED one where it
// starts and cannot connect to any peer.
#include "internal/host_transport/transport.h"
#include "shared.h"

extern "C" int nvshmemt_init(nvshmem_transport** result, nvshmemi_cuda_fn_table*, int) {
  if (is_rank_in("MOCK_IBGDA_ABSENT")) return 1;
  nvshmem_transport* transport = *result = new nvshmem_transport{};
  transport->api_version = NVSHMEM_TRANSPORT_INTERFACE_VERSION;
  transport->attr = NVSHMEM_TRANSPORT_ATTR_CONNECTED;
  transport->is_successfully_initialized = transport->no_proxy = true;
  auto& ops = transport->host_ops;
  ops.can_reach_peer = [](int* access, auto...) {
    *access = NVSHMEM_TRANSPORT_CAP_GPU_WRITE | NVSHMEM_TRANSPORT_CAP_GPU_READ |
              NVSHMEM_TRANSPORT_CAP_GPU_ATOMICS;
    return 0;
  };
  ops.connect_endpoints = [](nvshmem_transport* self, auto...) -> int {
    return self->n_pes > 1 && is_rank_in("MOCK_IBGDA_UNCONNECTED");
  };
  const auto nothing = [](auto...) { return 0; };
  ops.get_mem_handle = nothing;
  ops.release_mem_handle = nothing;
  ops.show_info = nothing;
  ops.finalize = nothing;
  return 0;
}
