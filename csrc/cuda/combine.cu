// Combine on the GPU. A warp sums a segment of a token's rows in registers.
#include "csrc/cuda/kernels.cuh"
#include "csrc/cuda/sum_list.cuh"
#include "csrc/ops/combine.h"

namespace jax_ep::gpu {
namespace {

// The rows have the type T. Sums travel in the format Wire, with N values in each access.
template <class T, class Wire, int N>
struct RowOps {
  using Row = Floats<T>;
  // A lane keeps the sums of this many vectors in its registers.
  static constexpr int kSumDepth = sizeof(T) * N > kVectorBytes ? 2 : 4;

  // Adds up the list's items. The terms that were sent have the format `sent`.
  template <class Sent, class Out>
  __device__ __forceinline__ static void add_list(const CombineCall& call, const Step& step,
                                                  SumList& list, Sent sent, Out out) {
    const bool is_whole =
        access_bytes(0, call.rows, call.addend, call.y) == kVectorBytes && call.width % N == 0;
    with_segment<N, kSumDepth, Wire::kIsFp8>(is_whole, [&](auto tag) {
      add_up_items<typename decltype(tag)::Type, Row>(list, step.tile.width, looks_ahead(step),
                                                      sent, out);
    });
  }

  __device__ __forceinline__ static void append_rows(const CombineCall& call, const Step& step,
                                                     TokenLanes<Summand>& lanes) {
    lanes.append_rows(call, step, [&](int32_t row, float weight) {
      return Summand{call.rows + (row * call.width + step.tile.column) * sizeof(T), weight, false};
    });
  }

  __device__ __forceinline__ static void push_sums(const CombineCall& call,
                                                   const ReduceStep& step) {
    const auto prepare = [&](WorkItem& item) {
      const int choice = item.size > 0 ? SumList::get().choices[item.first] : -1;
      item.peer = step.reserve_inbox(item.token, choice);
      return item.peer != nullptr;
    };
    const int top_k = call.routing.top_k;
    for_each_batch<Summand>(
        step, step.tokens_added_elsewhere(), top_k, top_k,
        [&](auto& lanes) { append_rows(call, step, lanes); }, prepare,
        [&](SumList& list) { add_list(call, step, list, Row(), Wire(call.fp8)); });
  }

  template <bool kIsOwner>
  __device__ __forceinline__ static void add_up(const CombineCall& call, const ReduceStep& step) {
    const int top_k = call.routing.top_k, senders = step.senders(kIsOwner);
    const auto append = [&](TokenLanes<Summand>& lanes) {
      append_rows(call, step, lanes);
      lanes.append(senders > 1 ? senders : 0, [&](int sender, Summand& term) {
        term = {step.sent_sum(lanes.item.token, sender), 1.0f, true};
        return term.row != nullptr;
      });
    };
    const auto prepare = [&](WorkItem& item) {
      if constexpr (kIsOwner) {
        const int64_t offset = token_offset(call, step, item.token.i);
        if (call.addend) {
          SumList::get().entries[item.first + item.size++] = {call.addend + offset, 1.0f, false};
        }
        item.peer = call.y + offset;
      } else {
        item.peer = step.reserve_total(item.token, item.size > 0);
      }
      return item.peer != nullptr;
    };
    const std::conditional_t<kIsOwner, Row, Wire> out(call.fp8);
    for_each_batch<Summand>(
        step, step.tokens_added_here(kIsOwner), top_k + senders + 1, max(top_k, senders), append,
        prepare, [&](SumList& list) { add_list(call, step, list, Wire(call.fp8), out); });
  }
};

template <class T, class Wire, int N>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_combine(const __grid_constant__ Comm comm, const __grid_constant__ CombineCall call) {
  run_combine<RowOps<T, Wire, N>>(comm, blockIdx.x, call);
}

using Kernel = void (*)(Comm, CombineCall);

Kernel choose_kernel(Element element, bool float_wire, bool fp8) {
  return with_float(element, [&](auto tag) -> Kernel {
    using T = typename decltype(tag)::Type;
    if (fp8) return jax_ep_combine<T, Scaled, Scaled::N>;
    if (float_wire) return jax_ep_combine<T, Floats<float>, kVectorBytes / 4>;
    return jax_ep_combine<T, Floats<T>, kVectorBytes / sizeof(T)>;
  });
}

}  // namespace

void preload_combine() {
  for (Element element : {Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (bool float_wire : {false, true}) {
      for (bool fp8 : {false, true}) preload(choose_kernel(element, float_wire, fp8));
    }
  }
}

}  // namespace jax_ep::gpu

void jax_ep::backend::combine(const Comm& comm, const CombineCall& call, Stream stream) {
  gpu::launch(gpu::choose_kernel(call.element, call.wire == Element::kFloat32, call.fp8.block),
              min(comm.layout.channels, call.routing.tokens), stream, comm, call);
}
