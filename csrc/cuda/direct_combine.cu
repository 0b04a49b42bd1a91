// The row operations of ops/direct_combine.h on the GPU.
#include "csrc/cuda/block.cuh"
#include "csrc/cuda/copy.cuh"
#include "csrc/cuda/kernels.cuh"
#include "csrc/cuda/sum.cuh"
#include "csrc/ops/direct_combine.h"

namespace jax_ep::gpu {
namespace {

// The rows have the type T.
template <class T>
struct RowOps {
  static constexpr int N = kVectorBytes / sizeof(T);
  // A warp loads so many terms before it adds any.
  static constexpr int kTerms = 8;
  using Row = Floats<T>;

  __device__ __forceinline__ static void push_rows(const CombineCall&, const Step& step,
                                                   const DirectLists& lists) {
    const int bytes = step.tile.width * sizeof(T), parts = CopySegment::count(bytes);
    JAX_EP_NO_UNROLL
    for (int task = warp(); task < lists.copies * parts; task += kWarps) {
      const auto [index, part] = divide(task, parts);
      const RowCopy row = lists.copy[index];
      const int at = part * CopySegment::kWidth;
      copy(
          access_bytes(bytes, row.from), row.from + at, Cache::kPass,
          min(bytes - at, CopySegment::kWidth), [&](auto use) { use(row.to + at); }, Cache::kPass);
    }
  }

  // Adds `terms`, which are one token's, to `total`.
  template <class Segment>
  __device__ __forceinline__ static void add_token(const CombineCall& call, const Term* terms,
                                                   Sum<Segment>& total) {
    constexpr int kRun = Segment::N == 1 ? 1 : kTerms;
    const int top_k = call.routing.top_k;
    Sum<Segment> of_rank = total;
    JAX_EP_NO_UNROLL
    for (int first = 0; first < top_k; first += kRun) {
      Fragment<Row, Segment> rows[kRun] = {};
      uint8_t has_row[kRun] = {};
      // A row is loaded before it is known to have arrived, so that the two latencies overlap.
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (first + j >= top_k || !terms[first + j].row) continue;
        const Term& term = terms[first + j];
        rows[j].load({}, total.segment, term.row);
        has_row[j] = term.arrived ? *term.arrived : 1;
      }
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (first + j >= top_k) break;
        const Term& term = terms[first + j];
        if (has_row[j]) of_rank.add(rows[j], term.weight);
        if (!term.is_last_of_its_rank) continue;
        if (term.arrived && call.wire == call.element) of_rank.template round_to<T>();
        of_rank.move_into(total);
      }
    }
  }

  __device__ __forceinline__ static void add_terms(const CombineCall& call, const Step& step,
                                                   const DirectLists& lists) {
    const bool is_whole =
        access_bytes(0, call.rows, call.addend, call.y) == kVectorBytes && call.width % N == 0;
    with_segment<N, 1, false>(is_whole, [&](auto tag) {
      using Segment = typename decltype(tag)::Type;
      const int parts = Segment::count(step.tile.width);
      JAX_EP_NO_UNROLL
      for (int task = warp(); task < step.tile.tokens * parts; task += kWarps) {
        const auto [i, part] = divide(task, parts);
        Sum<Segment> total(part, step.tile.width);
        add_token(call, lists.terms + i * call.routing.top_k, total);
        if (call.addend) total.add_row(Row(), call.addend + token_offset(call, step, i));
        total.store(Row(), call.y + token_offset(call, step, i));
      }
    });
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_combine_direct(const __grid_constant__ Comm comm,
                          const __grid_constant__ CombineCall call) {
  run_direct_combine<RowOps<T>>(comm, blockIdx.x, call);
}

auto choose_kernel(Element element) {
  return with_float(element,
                    [](auto tag) { return jax_ep_combine_direct<typename decltype(tag)::Type>; });
}

}  // namespace

void preload_direct_combine() {
  for (Element element : {Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    preload(choose_kernel(element));
  }
}

}  // namespace jax_ep::gpu

void jax_ep::backend::direct_combine(const Comm& comm, const CombineCall& call, Stream stream) {
  const int blocks = min(comm.layout.channels, call.routing.tokens * call.tiling.slices);
  gpu::launch(gpu::choose_kernel(call.element), {blocks}, stream, comm, call);
}
