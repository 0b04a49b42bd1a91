// Combine on the GPU. A warp sums a segment of a token's rows in registers.
#include "csrc/combining.h"
#include "csrc/cuda/launch.h"
#include "csrc/cuda/segment.cuh"
#include "csrc/cuda/visits.cuh"

namespace jax_ep::gpu {
namespace {

// A float32 sum of one segment of several rows.
template <int N>
struct Sum {
  Segment<N> segment;
  float values[kDepth][N] = {};

  __device__ Sum(int part, int width) : segment(part, width) {}

  template <Memory kMemory, class T>
  __device__ __forceinline__ void add(const T* row, float weight) {
    Vector<T, N> vectors[kDepth];
    segment.template load<kMemory>(vectors, row);
    segment.for_each([&](int d, int) {
      float terms[N];
      vectors[d].widen(terms);
      for (int n = 0; n < N; ++n) values[d][n] += weight * terms[n];
    });
  }

  template <Memory kMemory, class T>
  __device__ __forceinline__ void store(T* row) const {
    segment.for_each([&](int d, int column) {
      Vector<T, N> vector;
      vector.narrow(values[d]);
      vector.template store<kMemory>(row + column);
    });
  }
};

template <class T, class W, int N>
struct Mover {
  using Row = T;
  using Wire = W;

  __device__ __forceinline__ static void add_rows(const CombineCall& call, const Step<Team>& step,
                                                  const Visit& visit, Sum<N>& sum) {
    const VisitList& list = visit_list();
    const T* rows = reinterpret_cast<const T*>(call.rows) + step.tile.column;
#pragma unroll 1
    for (int entry = visit.entry; entry < visit.entry + visit.rows; ++entry) {
      sum.template add<Memory::kArray>(rows + list.row[entry] * call.width, list.weight[entry]);
    }
  }

  __device__ __forceinline__ static void send_sums(const CombineCall& call,
                                                   const Step<Team>& step) {
    const auto admit = [&](Visit& visit) {
      const Section inbox = inbox_for(step, visit.source);
      if (!inbox.base) return false;
      inbox.place(visit.i) = visit.rows > 0 ? visit.i + 1 : 0;
      visit.peer = inbox.row(visit.i + 1, step.tile);
      return visit.rows > 0;
    };
    const auto send = [&](const Visit& visit, int part) {
      Sum<N> sum(part, step.tile.width);
      add_rows(call, step, visit, sum);
      sum.template store<Memory::kRing>(reinterpret_cast<Wire*>(visit.peer));
    };
    const Sources others{step.channel.rank() + 1, step.channel.layout().ranks - 1};
    for_each_visit(call, step, others, Segment<N>::count(step.tile.width), admit, send);
  }

  // Adds the sums that other ranks sent for the tile's token `i`. Lanes look in 32 inboxes at once.
  __device__ __forceinline__ static void add_sent(const Inboxes& inboxes, const Tile& tile, int i,
                                                  Sum<N>& sum) {
    for (int first = 0; first < inboxes.count; first += kWarp) {
      const int j = first + lane();
      const std::byte* row =
          j < inboxes.count && j != inboxes.own ? inboxes[j].find(i, tile) : nullptr;
      for (unsigned left = __ballot_sync(kAllLanes, row != nullptr); left != 0; left &= left - 1) {
        const uintptr_t next =
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(row), __ffs(left) - 1);
        sum.template add<Memory::kRing>(reinterpret_cast<const Wire*>(next), 1.0f);
      }
    }
  }

  template <class Out, class Target>
  __device__ __forceinline__ static void add_up(const CombineCall& call, const Step<Team>& step,
                                                int owner, const Inboxes& inboxes, Target target) {
    const auto admit = [&](Visit& visit) {
      visit.peer = target(visit.i);
      return visit.peer != nullptr;
    };
    const auto add = [&](const Visit& visit, int part) {
      Sum<N> sum(part, step.tile.width);
      add_rows(call, step, visit, sum);
      add_sent(inboxes, step.tile, visit.i, sum);
      Out* total = reinterpret_cast<Out*>(visit.peer);
      owner == step.channel.rank() ? sum.template store<Memory::kArray>(total)
                                   : sum.template store<Memory::kRing>(total);
    };
    for_each_visit(call, step, Sources{owner, 1}, Segment<N>::count(step.tile.width), admit, add);
  }
};

template <class Mover>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_combine(const __grid_constant__ Group group, const __grid_constant__ CombineCall call) {
  run_combine<Team, Mover>(group, blockIdx.x, call);
}

using Kernel = void (*)(Group, CombineCall);

// A vector is 16 bytes of the wire's type, or a single element.
template <class T, class Wire>
Kernel wire_kernel(bool wide) {
  return wide ? jax_ep_combine<Mover<T, Wire, 16 / sizeof(Wire)>>
              : jax_ep_combine<Mover<T, Wire, 1>>;
}

template <class T>
Kernel float_kernel(bool float_wire, bool wide) {
  return float_wire ? wire_kernel<T, float>(wide) : wire_kernel<T, T>(wide);
}

Kernel choose_kernel(Element element, bool float_wire, bool wide) {
  if (element == Element::kBfloat16) return float_kernel<__nv_bfloat16>(float_wire, wide);
  if (element == Element::kFloat16) return float_kernel<__half>(float_wire, wide);
  return wire_kernel<float, float>(wide);
}

}  // namespace

void preload_combine() {
  for (Element element : {Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (bool float_wire : {false, true}) {
      for (bool wide : {false, true}) preload(choose_kernel(element, float_wire, wide));
    }
  }
}

}  // namespace jax_ep::gpu

void jax_ep::backend::combine(const Group& group, const CombineCall& call, Stream stream) {
  const bool wide =
      gpu::access_bytes(call.width * size_of(call.element), {call.rows, call.y}) == 16;
  gpu::launch(gpu::choose_kernel(call.element, call.wire == Element::kFloat32, wide),
              group.layout.channels, gpu::kThreads, stream, group, call);
}
