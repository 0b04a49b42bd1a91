// Combine on the GPU. A warp sums a segment of a token's rows in registers.
#include "csrc/cuda/kernels.cuh"
#include "csrc/cuda/sum.cuh"
#include "csrc/cuda/work_items.cuh"
#include "csrc/ops/combine.h"

namespace jax_ep::gpu {
namespace {

// A lane keeps the sums of this many vectors in its registers.
constexpr int kSumDepth = 4;

// The rows have the type T. Sums travel in the format Wire, with N values in each access.
template <class T, class Wire, int N>
struct RowOps {
  using Row = Floats<T>;

  // Calls `work(item, sum)` for each segment of each item. `sum` adds up the item's rows on this
  // rank.
  template <class Prepare, class Work>
  __device__ __forceinline__ static void for_each_sum(const CombineCall& call, const Step& step,
                                                      TokenRange range, Prepare prepare,
                                                      Work work) {
    const bool is_whole =
        access_bytes(0, call.rows, call.addend, call.y) == kVectorBytes && call.width % N == 0;
    with_segment<N, kSumDepth, Wire::kIsFp8>(is_whole, [&](auto tag) {
      using Segment = typename decltype(tag)::Type;
      const int parts = Segment::count(step.tile.width);
      for_each_item(call, step, range, parts, prepare, [&](const WorkItem& item, int part) {
        Sum<Segment> sum(part, step.tile.width);
        work(item, sum);
      });
    });
  }

  template <class Sum>
  __device__ __forceinline__ static void add_rows(const CombineCall& call, const Step& step,
                                                  const WorkItem& item, Sum& sum) {
    const int32_t* rows = work_list().row + item.entry;
    const float* weights = work_list().weight + item.entry;
    sum.add(
        Row(), item.rows,
        [&] { return call.rows + (*rows++ * call.width + step.tile.column) * sizeof(T); },
        [&](int j) { return weights[j]; });
  }

  __device__ __forceinline__ static void push_sums(const CombineCall& call,
                                                   const ReduceStep& step) {
    const auto prepare = [&](WorkItem& item) {
      const int choice = item.rows > 0 ? work_list().choice[item.entry] : -1;
      item.peer = step.reserve_inbox(item.token, choice);
      return item.peer != nullptr;
    };
    const TokenRange tokens = step.tokens_added_elsewhere();
    for_each_sum(call, step, tokens, prepare, [&](const WorkItem& item, auto& sum) {
      add_rows(call, step, item, sum);
      sum.store(Wire(call.fp8), item.peer);
    });
  }

  // Returns the token's sum from sender `first + lane()`, or null. So a warp looks for 32 at once.
  __device__ __forceinline__ static const std::byte* look(const ReduceStep& step, TokenOfRank token,
                                                          int first) {
    return first + lane() < step.senders() ? step.sent_sum(token, first + lane()) : nullptr;
  }

  // Adds the sums that other ranks sent. `found` is what the first `look` gave.
  template <class Sum>
  __device__ __forceinline__ static void add_sent(const CombineCall& call, const ReduceStep& step,
                                                  TokenOfRank token, const std::byte* found,
                                                  Sum& sum) {
    for (int first = 0; first < step.senders(); found = look(step, token, first += kWarp)) {
      LanePointers sums(found);
      sum.add(Wire(call.fp8), sums.size(), [&] { return sums.pop(); }, [](int) { return 1.0f; });
    }
  }

  template <bool kIsOwner>
  __device__ __forceinline__ static void add_up(const CombineCall& call, const ReduceStep& step) {
    const auto prepare = [&](WorkItem& item) {
      item.peer = kIsOwner ? call.y + token_offset(call, step, item.token.i)
                           : step.reserve_total(item.token, item.rows > 0);
      return item.peer != nullptr;
    };
    if (BulkRing::is_there()) BulkRing::see_acquired_writes();
    for_each_sum(call, step, step.tokens_added_here(), prepare,
                 [&](const WorkItem& item, auto& sum) {
                   const std::byte* found = look(step, item.token, 0);
                   add_rows(call, step, item, sum);
                   add_sent(call, step, item.token, found, sum);
                   if constexpr (kIsOwner) {
                     if (call.addend)
                       sum.add_row(Row(), call.addend + token_offset(call, step, item.token.i));
                     sum.store(Row(), item.peer);
                   } else {
                     sum.store(Wire(call.fp8), item.peer);
                   }
                 });
  }
};

template <class T, class Wire, int N>
__global__ void __launch_bounds__(kThreads, 1)
    jax_ep_combine(const __grid_constant__ Comm comm, const __grid_constant__ CombineCall call) {
  if (BulkRing::is_there()) BulkRing::own().open();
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

// Returns the shared memory with the bulk rings, or without them if this GPU has no room.
int most_shared_bytes() {
  int device = 0, limit = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "asking for the GPU's shared memory");
  return limit >= kSharedBytesWithRings + (1 << 10) ? kSharedBytesWithRings : kSharedBytes;
}

}  // namespace

void preload_combine() {
  for (Element element : {Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (bool float_wire : {false, true}) {
      for (bool fp8 : {false, true})
        preload(choose_kernel(element, float_wire, fp8), most_shared_bytes());
    }
  }
}

}  // namespace jax_ep::gpu

void jax_ep::backend::combine(const Comm& comm, const CombineCall& call, Stream stream) {
  // A bulk copy has a longer latency than a load, which a call of few tokens cannot hide.
  constexpr int kTokensForRings = 16;
  const int blocks = min(comm.layout.channels, call.routing.tokens);
  const bool wants_rings = call.routing.tokens >= kTokensForRings * blocks;
  gpu::launch(gpu::choose_kernel(call.element, call.wire == Element::kFloat32, call.fp8.block),
              {blocks, wants_rings ? gpu::most_shared_bytes() : gpu::kSharedBytes}, stream, comm,
              call);
}
