// Combine on the GPU. A warp sums a segment of a token's rows in registers, and writes the sum into
// the owner's ring. The owner adds its own rows, unrounded, and then the others' sums by rank.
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

template <class T, class Wire, int N>
struct Mover {
  __device__ __forceinline__ static void add_rows(const CombineCall& call, const Step<Team>& step,
                                                  const Visit& visit, Sum<N>& sum) {
    const VisitList& list = visit_list();
    const T* rows = reinterpret_cast<const T*>(call.rows) + step.tile.column;
#pragma unroll 1
    for (int entry = visit.entry; entry < visit.entry + visit.rows; ++entry) {
      sum.template add<Memory::kArray>(rows + list.row[entry] * call.width, list.weight[entry]);
    }
  }

  __device__ static Wire* partial(std::byte* section, const Tile& tile, int i) {
    return reinterpret_cast<Wire*>(section + kTileTokens) + i * tile.pitch;
  }

  __device__ __forceinline__ static void send_partials(const CombineCall& call,
                                                       const Step<Team>& step) {
    const auto admit = [&](Visit& visit) {
      visit.peer = step.channel.section(visit.source, step.channel.rank(), step.number);
      visit.peer[visit.i] = std::byte{visit.rows > 0};
      return visit.rows > 0;
    };
    const auto send = [&](const Visit& visit, int part) {
      Sum<N> sum(part, step.tile.width);
      add_rows(call, step, visit, sum);
      sum.template store<Memory::kRing>(partial(visit.peer, step.tile, visit.i));
    };
    const Sources others{1, step.channel.layout().ranks - 1};
    for_each_visit(call, step, others, Segment<N>::count(step.tile.width), admit, send);
  }

  // Adds the sums that other ranks sent for a token of this one. Lanes look at 32 ranks at a time.
  __device__ __forceinline__ static void add_sent(const Step<Team>& step, const Visit& visit,
                                                  Sum<N>& sum) {
    const Layout& layout = step.channel.layout();
    const auto section = [&](int writer) { return visit.peer + writer * layout.section_bytes; };
    for (int first = 0; first < layout.ranks; first += kWarp) {
      const int writer = first + lane();
      const bool sent = writer < layout.ranks && writer != visit.source &&
                        __ldcg(reinterpret_cast<const uint8_t*>(section(writer)) + visit.i) != 0;
      for (unsigned left = __ballot_sync(kAllLanes, sent); left != 0; left &= left - 1) {
        const Wire* row = partial(section(first + __ffs(left) - 1), step.tile, visit.i);
        sum.template add<Memory::kRing>(row, 1.0f);
      }
    }
  }

  __device__ __forceinline__ static void add_partials(const CombineCall& call,
                                                      const Step<Team>& step) {
    const auto admit = [&](Visit& visit) {
      visit.peer = step.channel.slot(visit.source, step.number);
      return true;
    };
    const auto add = [&](const Visit& visit, int part) {
      Sum<N> sum(part, step.tile.width);
      add_rows(call, step, visit, sum);
      add_sent(step, visit, sum);
      T* y = reinterpret_cast<T*>(call.y) + step.token(visit.i) * call.width + step.tile.column;
      sum.template store<Memory::kArray>(y);
    };
    for_each_visit(call, step, Sources{0, 1}, Segment<N>::count(step.tile.width), admit, add);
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
