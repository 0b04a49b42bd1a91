// Dispatch on the GPU. A warp reads a segment of a token once, from the peer that staged it, and
// writes it to each of the token's rows.
#include "csrc/cuda/launch.h"
#include "csrc/cuda/segment.cuh"
#include "csrc/cuda/visits.cuh"
#include "csrc/dispatching.h"

namespace jax_ep::gpu {
namespace {

// What the three movers share. They move N elements of type T in one access.
template <class T, int N>
struct Stager {
  using Vectors = Vector<T, N>[kDepth];

  // Where entry `j` of a visit starts in an array of C rows.
  __device__ static int64_t row_at(const DispatchCall& call, const Step<Team>& step,
                                   const Visit& visit, int j) {
    return visit_list().row[visit.entry + j] * call.width + step.tile.column;
  }

  __device__ __forceinline__ static void copy(const DispatchCall& call, const Step<Team>& step,
                                              Section to, bool packed) {
    const int segments = Segment<N>::count(step.tile.width);
    for (int item = threadIdx.x / kWarp; item < step.tile.tokens * segments;
         item += kThreads / kWarp) {
      const int i = item / segments;
      std::byte* row = packed ? to.find(i, step.tile) : to.row(i + 1, step.tile);
      if (!row) continue;
      const Segment<N> segment(item % segments, step.tile.width);
      Vectors x;
      // This rank's own rows are still to be made from x, so it is read as a ring is.
      segment.template load<Memory::kRing>(x, reinterpret_cast<const T*>(own_token(call, step, i)));
      segment.template store<Memory::kRing>(x, reinterpret_cast<T*>(row));
    }
  }

  // Calls `work(visit, token, part)` for the tile's tokens, of all ranks, that have rows here.
  template <class Work>
  __device__ __forceinline__ static void for_each_token(const DispatchCall& call,
                                                        const Step<Team>& step, int parts,
                                                        Work work) {
    const auto admit = [&](Visit& visit) {
      visit.peer = const_cast<std::byte*>(find_token(call, step, visit.source, visit.i));
      return visit.rows > 0 && visit.peer;
    };
    for_each_visit(call, step, {step.channel.rank(), step.channel.layout().ranks}, parts, admit,
                   [&](const Visit& visit, int part) {
                     work(visit, reinterpret_cast<const T*>(visit.peer), part);
                   });
  }

  __device__ __forceinline__ static void store_weighted(const DispatchCall& call,
                                                        const Step<Team>& step, const Visit& visit,
                                                        int j, const Segment<N>& segment,
                                                        const Vectors& x) {
    const float weight = visit_list().weight[visit.entry + j];
    T* row = reinterpret_cast<T*>(call.rows) + row_at(call, step, visit, j);
    segment.for_each([&](int d, int column) {
      float values[N];
      x[d].widen(values);
      for (int n = 0; n < N; ++n) values[n] *= weight;
      Vector<T, N> scaled;
      scaled.narrow(values);
      scaled.template store<Memory::kArray>(row + column);
    });
  }
};

// Makes rows, as they are or weighted.
template <class T, int N, bool kWeighted>
struct RowMover : Stager<T, N> {
  using Base = Stager<T, N>;

  __device__ __forceinline__ static void deliver(const DispatchCall& call, const Step<Team>& step) {
    const int segments = Segment<N>::count(step.tile.width);
    Base::for_each_token(call, step, segments, [&](const Visit& visit, const T* token, int part) {
      const Segment<N> segment(part, step.tile.width);
      typename Base::Vectors x;
      segment.template load<Memory::kRing>(x, token);
      for (int j = 0; j < visit.rows; ++j) {
        if constexpr (kWeighted) {
          Base::store_weighted(call, step, visit, j, segment, x);
        } else {
          T* row = reinterpret_cast<T*>(call.rows) + Base::row_at(call, step, visit, j);
          segment.template store<Memory::kArray>(x, row);
        }
      }
    });
  }
};

// Takes each token's dot products with the probe, and makes weighted rows if there are weights. One
// warp takes the tile's whole width, so that a dot is summed in one order.
template <class T, int N>
struct DotMover : Stager<T, N> {
  using Base = Stager<T, N>;

  __device__ __forceinline__ static float dot(const Segment<N>& segment,
                                              const typename Base::Vectors& x, const T* row) {
    typename Base::Vectors probe;
    segment.template load<Memory::kArray>(probe, row);
    float sum = 0;
    segment.for_each([&](int d, int) {
      float a[N], b[N];
      x[d].widen(a);
      probe[d].widen(b);
      for (int n = 0; n < N; ++n) sum += a[n] * b[n];
    });
    for (int span = kWarp / 2; span > 0; span /= 2) sum += __shfl_xor_sync(kAllLanes, sum, span);
    return sum;
  }

  __device__ __forceinline__ static void deliver(const DispatchCall& call, const Step<Team>& step) {
    // Lane j % kWarp alone touches the sum of a visit's entry j.
    __shared__ float all_sums[VisitList::kEntries];
    Base::for_each_token(call, step, 1, [&](const Visit& visit, const T* token, int) {
      float* sums = all_sums + visit.entry;
      for (int j = lane(); j < visit.rows; j += kWarp) sums[j] = 0;
      for (int part = 0; part < Segment<N>::count(step.tile.width); ++part) {
        const Segment<N> segment(part, step.tile.width);
        typename Base::Vectors x;
        segment.template load<Memory::kRing>(x, token);
        for (int j = 0; j < visit.rows; ++j) {
          const T* probe = reinterpret_cast<const T*>(call.probe);
          const float sum = dot(segment, x, probe + Base::row_at(call, step, visit, j));
          if (lane() == j % kWarp) sums[j] += sum;
          if (call.weighted) Base::store_weighted(call, step, visit, j, segment, x);
        }
      }
      float* dots = step.dots(visit.source, visit.i, call.routing.top_k);
      for (int j = lane(); j < visit.rows; j += kWarp) {
        float* total = dots + visit_list().choice[visit.entry + j];
        // Earlier columns were taken by this block, in earlier steps.
        __stcg(total, step.tile.column == 0 ? sums[j] : __ldcg(total) + sums[j]);
      }
    });
  }
};

template <class Mover>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_dispatch(const __grid_constant__ Group group, const __grid_constant__ DispatchCall call,
                    Part part) {
  run_dispatch<Team, Mover>(group, blockIdx.x, call, part);
}

using Kernel = void (*)(Group, DispatchCall, Part);

template <class T, int N>
Kernel float_kernel(bool probed) {
  return probed ? jax_ep_dispatch<DotMover<T, N>> : jax_ep_dispatch<RowMover<T, N, true>>;
}

template <class T>
Kernel float_kernel(int access, bool probed) {
  return access == 16 ? float_kernel<T, 16 / sizeof(T)>(probed) : float_kernel<T, 1>(probed);
}

Kernel choose_kernel(Element element, int access, bool probed) {
  if (element == Element::kBfloat16) return float_kernel<__nv_bfloat16>(access, probed);
  if (element == Element::kFloat16) return float_kernel<__half>(access, probed);
  if (element == Element::kFloat32) return float_kernel<float>(access, probed);
  return access == 16  ? jax_ep_dispatch<RowMover<uint8_t, 16, false>>
         : access >= 4 ? jax_ep_dispatch<RowMover<uint8_t, 4, false>>
         : access == 2 ? jax_ep_dispatch<RowMover<uint8_t, 2, false>>
                       : jax_ep_dispatch<RowMover<uint8_t, 1, false>>;
}

}  // namespace

void preload_dispatch() {
  for (Element element :
       {Element::kByte, Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (int access : {1, 2, 4, 16}) {
      for (bool probed : {false, true}) preload(choose_kernel(element, access, probed));
    }
  }
}

void dispatch_part(const Group& group, const DispatchCall& call, Part part,
                   backend::Stream stream) {
  const int access = access_bytes(call.row_bytes(), {call.x, call.probe, call.rows});
  launch(choose_kernel(call.element, access, call.probed), group.layout.channels, kThreads, stream,
         group, call, part);
}

}  // namespace jax_ep::gpu

void jax_ep::backend::dispatch(const Group& group, const DispatchCall& call, Stream stream) {
  gpu::dispatch_part(group, call, Part::kWhole, stream);
}
