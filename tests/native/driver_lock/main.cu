// Tries to provoke the deadlock that csrc/runtime/rendezvous.h describes, with two CUDA contexts on
// one GPU in the place of two GPUs.
//
// Thread 0 launches a kernel that waits for thread 1's kernel, and then makes a call that may take
// a lock of the driver. Thread 1 launches a little later. For each such call, this prints whether
// the kernels met, first without the rendezvous and then with it.
#include <cstdio>
#include <cuda/ptx>
#include <thread>

#include "csrc/cuda/kernels.cuh"
#include "csrc/runtime/rendezvous.h"
#include "tests/native/driver.h"

namespace {

using jax_ep::gpu::check;
using namespace std::chrono_literals;

struct Flags {
  volatile int has_arrived[2], has_timed_out[2];
};

__global__ void meet(Flags* flags, int me) {
  flags->has_arrived[me] = 1;
  const uint64_t start = cuda::ptx::get_sreg_globaltimer();
  while (!flags->has_arrived[1 - me] && !flags->has_timed_out[me]) {
    flags->has_timed_out[me] = cuda::ptx::get_sreg_globaltimer() - start > 1'000'000'000;
  }
}

constexpr char kEmptyKernel[] = R"(
.version 7.0
.target sm_80
.address_size 64
.global .u32 variable[1024];
.visible .entry empty() { ret; }
)";

void require(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(status));
}

void launch_empty(CUfunction function, cudaStream_t stream) {
  require(DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr));
}

void load_module(cudaStream_t stream) {
  CUmodule module;
  CUfunction function;
  require(DRIVER(cuModuleLoadData)(&module, kEmptyKernel));
  require(DRIVER(cuModuleGetFunction)(&function, module, "empty"));
  launch_empty(function, stream);
}

// This is how cuBLAS loads a kernel when it first needs it.
void load_library(cudaStream_t stream) {
  CUlibrary library;
  CUkernel kernel;
  require(
      DRIVER(cuLibraryLoadData)(&library, kEmptyKernel, nullptr, nullptr, 0, nullptr, nullptr, 0));
  require(DRIVER(cuLibraryGetKernel)(&kernel, library, "empty"));
  launch_empty(reinterpret_cast<CUfunction>(kernel), stream);
}

void instantiate_graph(cudaStream_t stream) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaGraphNode_t node;
  check(cudaGraphCreate(&graph, 0), "making a graph");
  check(cudaGraphAddEmptyNode(&node, graph, nullptr, 0), "adding a node");
  check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  check(cudaGraphLaunch(executable, stream), "launching a graph");
}

void allocate_and_free(cudaStream_t) {
  void *device, *pinned;
  check(cudaMalloc(&device, 64 << 20), "allocating");
  check(cudaHostAlloc(&pinned, 1 << 20, cudaHostAllocPortable), "allocating pinned memory");
  check(cudaFree(device), "freeing");
  check(cudaFreeHost(pinned), "freeing pinned memory");
}

struct Rank {
  CUcontext context;
  cudaStream_t stream;
  jax_ep::Rendezvous rendezvous;
};

bool have_met(Rank (&ranks)[2], Flags* flags, void (*locking_call)(cudaStream_t), bool together) {
  new (flags) Flags{};
  for (int me : {0, 1}) {
    ranks[me].rendezvous.reset(5s);
    ranks[me].rendezvous.set_peers(
        std::vector<const jax_ep::Rendezvous*>(together, &ranks[1 - me].rendezvous));
  }
  const auto run = [&](int me) {
    require(DRIVER(cuCtxSetCurrent)(ranks[me].context));
    if (me == 1) std::this_thread::sleep_for(200ms);
    ranks[me].rendezvous.around([&] { meet<<<1, 1, 0, ranks[me].stream>>>(flags, me); },
                                [] { return false; });
    if (me == 0) locking_call(ranks[me].stream);
    check(cudaStreamSynchronize(ranks[me].stream), "waiting for the kernels");
  };
  std::thread other(run, 1);
  run(0);
  other.join();
  return flags->has_arrived[0] && flags->has_arrived[1] && !flags->has_timed_out[0];
}

}  // namespace

int main() {
  Rank ranks[2];
  require(DRIVER(cuInit)(0));
  for (Rank& rank : ranks) {
    require(DRIVER(cuCtxCreate_v4)(&rank.context, nullptr, 0, 0));
    check(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking), "making a stream");
    jax_ep::gpu::preload(meet);
  }
  Flags* flags;
  check(cudaHostAlloc(&flags, sizeof(Flags), cudaHostAllocPortable), "allocating the flags");
  const std::pair<const char*, void (*)(cudaStream_t)> calls[] = {{"module", load_module},
                                                                  {"library", load_library},
                                                                  {"graph", instantiate_graph},
                                                                  {"memory", allocate_and_free}};
  for (const bool together : {false, true}) {
    for (const auto& [name, call] : calls) {
      std::printf("%s, %s the rendezvous: %s\n", name, together ? "with" : "without",
                  have_met(ranks, flags, call, together) ? "met" : "deadlocked");
    }
  }
}
