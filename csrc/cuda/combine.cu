// Combine on the GPU. A warp sums a segment of a token's rows in registers.
#include "csrc/cuda/formats.cuh"
#include "csrc/cuda/launch.h"
#include "csrc/cuda/work_items.cuh"
#include "csrc/ops/combine.h"

namespace jax_ep::gpu {
namespace {

// A lane keeps the sums of kSumDepth vectors in registers, and up to kTermBytes of loads in flight.
constexpr int kSumDepth = 4, kTermBytes = 128;

// A float32 sum of one segment of several rows.
template <class Segment>
struct Sum {
  static constexpr int N = Segment::N;

  Segment segment;
  float values[Segment::kDepth][N] = {};

  __device__ Sum(int part, int width) : segment(part, width) {}

  // Adds `weight(j)` times the j-th row that `next()` gives, for j below `count`. It loads several
  // rows before it adds any.
  template <class Format, class Next, class Weight>
  __device__ __forceinline__ void add(Format format, int count, Next next, Weight weight) {
    using Term = Fragment<Format, Segment>;
    constexpr int kFit = max<int>(1, min<int>(4, kTermBytes / sizeof(Term)));
    constexpr int kTerms = Segment::kRagged || N == 1 ? 1 : kFit;
    JAX_EP_NO_UNROLL
    for (int first = 0; first < count; first += kTerms) {
      Term terms[kTerms] = {};
#pragma unroll
      for (int j = 0; j < kTerms; ++j) {
        if (first + j < count) terms[j].load(format, segment, next());
      }
#pragma unroll
      for (int j = 0; j < kTerms; ++j) {
        if (first + j < count) add(terms[j], weight(first + j));
      }
    }
  }

  template <class Term>
  __device__ __forceinline__ void add(const Term& term, float weight) {
    segment.for_each([&](int d, int) {
      float wide[N];
      term.bits[d].widen(wide);
      for (int n = 0; n < N; ++n) values[d][n] += weight * wide[n];
    });
  }

  template <class Format>
  __device__ __forceinline__ void store(Format format, std::byte* row) const {
    segment.for_each([&](int d, int column) { format.store(segment, row, column, values[d]); });
  }
};

// The rows have the type T. Sums travel in the format Wire, with N values in each access.
template <class T, class Wire, int N>
struct RowOps {
  using Row = Floats<T>;

  // Calls `work(item, sum)` for each segment of each item. `sum` adds up the item's rows on this
  // rank.
  template <class Prepare, class Work>
  __device__ __forceinline__ static void for_each_sum(const CombineCall& call, const Step& step,
                                                      Sources sources, Prepare prepare, Work work) {
    const bool is_whole =
        access_bytes(0, call.rows, call.addend, call.y) == kVectorBytes && call.width % N == 0;
    with_segment<N, kSumDepth, Wire::kIsFp8>(is_whole, [&](auto tag) {
      using Segment = typename decltype(tag)::Type;
      const int parts = Segment::count(step.tile.width);
      for_each_item(call, step, sources, parts, prepare, [&](const WorkItem& item, int part) {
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

  __device__ __forceinline__ static void push_sums(const CombineCall& call, const Step& step) {
    const auto prepare = [&](WorkItem& item) {
      item.peer = reserve_inbox(step, item.source, item.i, item.rows > 0);
      return item.peer != nullptr;
    };
    const Sources others{step.channel.rank() + 1, step.channel.layout().ranks - 1};
    for_each_sum(call, step, others, prepare, [&](const WorkItem& item, auto& sum) {
      add_rows(call, step, item, sum);
      sum.store(Wire(call.fp8), item.peer);
    });
  }

  // Returns the place of the tile's token `i` in inbox `first + lane()`, or 0 if it is not there.
  // So a warp looks in 32 inboxes at once.
  __device__ __forceinline__ static int look(const Inboxes& inboxes, int first, int i) {
    const int j = first + lane();
    return j < inboxes.count && j != inboxes.own ? inboxes[j].place(i) : 0;
  }

  // Adds the sums that other ranks sent. `place` is what the first `look` found.
  template <class Sum>
  __device__ __forceinline__ static void add_sent(const CombineCall& call, const Inboxes& inboxes,
                                                  const Tile& tile, int i, int place, Sum& sum) {
    for (int first = 0; first < inboxes.count; place = look(inboxes, first += kWarp, i)) {
      unsigned left = __ballot_sync(kAllLanes, place > 0 && place <= tile.tokens);
      const auto next = [&] {
        const int j = __ffs(left) - 1;
        left &= left - 1;
        return inboxes[first + j].row(__shfl_sync(kAllLanes, place, j), tile);
      };
      sum.add(Wire(call.fp8), __popc(left), next, [](int) { return 1.0f; });
    }
  }

  template <bool kIsOwner, class Target>
  __device__ __forceinline__ static void add_up(const CombineCall& call, const Step& step,
                                                int owner, const Inboxes& inboxes, Target target) {
    const auto prepare = [&](WorkItem& item) {
      item.peer = target(item.i);
      return item.peer != nullptr;
    };
    for_each_sum(call, step, {owner, 1}, prepare, [&](const WorkItem& item, auto& sum) {
      const int place = look(inboxes, 0, item.i);
      add_rows(call, step, item, sum);
      add_sent(call, inboxes, step.tile, item.i, place, sum);
      if constexpr (kIsOwner) {
        if (call.addend) {
          Fragment<Row, decltype(sum.segment)> addend;
          addend.load({}, sum.segment, call.addend + token_offset(call, step, item.i));
          sum.add(addend, 1.0f);
        }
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
              min(comm.layout.channels, call.routing.tokens), gpu::kThreads, stream, comm, call);
}
