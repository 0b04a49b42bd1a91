// The Python module _jax_ep_counting. It sets up one rank of a job that is not running, and records
// one call: the rank's `plan_and_dispatch` or its weighted `combine`, of bfloat16 tokens. A second
// call would read what the first has left where the peers' data belongs.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "csrc/counting/recorder.h"
#include "csrc/runtime/operations.h"

namespace nb = nanobind;

namespace jax_ep::counting {
namespace {

// [R, T, K]: the choices of all ranks.
using Ids = nb::ndarray<const int32_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

// Hands out zeroed arrays, which take memory only for the pages that are written.
class Pages {
 public:
  template <class T>
  T* take(int64_t count) {
    const size_t bytes = sizeof(T) * count;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (data == MAP_FAILED) {
      throw std::length_error("this machine cannot map " + std::to_string(bytes) + " bytes");
    }
    mappings_.emplace_back(data, [bytes](void* at) { munmap(at, bytes); });
    // A huge page would take memory for the rows around each header.
    madvise(data, bytes, MADV_NOHUGEPAGE);
    return static_cast<T*>(data);
  }

 private:
  std::vector<std::shared_ptr<void>> mappings_;
};

class Rank {
 public:
  // `nodes` gives each rank's node. The layout is the one for `max_tokens` = T.
  Rank(Ids ids, const std::vector<int>& nodes, int rank, int channels, int experts, int64_t hidden,
       int capacity)
      : ids_(ids), nodes_(nodes), rank_(rank), experts_(experts), hidden_(hidden) {
    const int ranks = nodes.size(), tokens = ids.shape(1), top_k = ids.shape(2);
    if (ids.shape(0) != nodes.size() || rank < 0 || rank >= ranks || ranks > kMaxRanks) {
      throw std::invalid_argument("ids, nodes and rank must be those of one group");
    }
    const int groups = ceil_div(experts, ranks);
    comm_ = {Layout::make(ranks, channels, tokens, top_k, row_bytes(), Extent::of({nodes}), false),
             pages_.take<Control>(1)};
    routing_ = {tokens, top_k, groups, capacity, false};
    routing_.row_of = ints(ids.size());
    routing_.rank_of = ints(tokens * top_k);
    routing_.gaps = pages_.take<Gap>(groups);
    routing_.failed = ints(1);

    Control& control = *comm_.control;
    control.open = 1;
    control.host = pages_.take<HostControl>(1);
    Topology& topology = control.epoch.topology;
    topology.describe(nodes, rank);
    control.epoch.section_bytes = comm_.layout.section_bytes(topology.most_links);
    std::byte* const own = pages_.take<std::byte>(comm_.layout.total_bytes);
    std::byte* const neighbours = pages_.take<std::byte>(comm_.layout.total_bytes);
    for (Route& route : topology.routes) route.buffer = route.via == rank ? own : neighbours;
  }

  // With an `fp8_block` other than 0, it quantizes. A small plan may take the weights along.
  std::vector<Launch> plan_and_dispatch(int fp8_block, bool with_weights) {
    const int groups = routing_.local_experts;
    PlanCall plan{0, routing_, experts_, /*align=*/1};
    plan.channels = small_plan_channels(comm_.layout, plan);
    plan.ids = ids_.data() + routing_.choice(rank_, 0);
    if (with_weights && plan.channels) {
      plan.weights = floats(routing_.tokens * routing_.top_k);
      plan.routing.weight_of = floats(ids_.size());
    }
    plan.position = ints(1);
    for (int32_t** result : {&plan.group_sizes, &plan.counts, &plan.rows_needed, &plan.num_dropped,
                             &plan.num_invalid, &plan.num_excluded}) {
      *result = ints(groups);
    }
    plan.row_expert = ints(routing_.capacity);
    plan.scratch = ints(plan_scratch_words(nodes_.size(), groups, routing_.tokens, routing_.top_k));

    DispatchCall call{0, routing_};
    call.fp8.block = fp8_block;
    call.quantize = fp8_block != 0;
    call.element = call.quantize ? Element::kBfloat16 : Element::kByte;
    call.width = row_bytes() / size_of(call.element);
    return record([&] { jax_ep::plan_and_dispatch(comm_, plan, call, nullptr); });
  }

  // `has_weights` says that the plan took them along, if it could.
  std::vector<Launch> combine(bool has_weights) {
    // The neighbours push no sums here, so this rank holds all the rows of its node. What the node
    // sends for a token does not depend on which of its ranks has the rows.
    for (size_t i = 0; i < ids_.size(); ++i) {
      const int32_t id = ids_.data()[i];
      const bool is_expert = id >= 0 && id < experts_;
      routing_.row_of[i] =
          is_expert && nodes_[id / routing_.local_experts] == nodes_[rank_] ? 0 : -1;
    }
    CombineCall call{0, routing_};
    call.element = call.wire = Element::kBfloat16;
    call.width = hidden_;
    call.weighted = true;
    call.weights = floats(routing_.tokens * routing_.top_k);
    call.weight_of = floats(ids_.size());
    call.gathers_weights =
        !has_weights || !is_small_plan(routing_.tokens, routing_.top_k, experts_);
    call.rows = pages_.take<std::byte>(row_bytes());
    call.y = pages_.take<std::byte>(routing_.tokens * row_bytes());
    return record([&] { jax_ep::combine(comm_, call, nullptr); });
  }

  int channels() const { return comm_.layout.channels; }

 private:
  int64_t row_bytes() const { return hidden_ * size_of(Element::kBfloat16); }
  int32_t* ints(int64_t count) { return pages_.take<int32_t>(count); }
  float* floats(int64_t count) { return pages_.take<float>(count); }

  template <class Call>
  std::vector<Launch> record(Call call) {
    Recorder recorder;
    call();
    if (const uint32_t fault = comm_.control->fault) {
      throw std::logic_error("the counted call ended with fault " + std::to_string(fault));
    }
    return recorder.take();
  }

  const Ids ids_;
  const std::vector<int> nodes_;
  const int rank_, experts_;
  const int64_t hidden_;
  Pages pages_;
  Comm comm_;
  Routing routing_;
};

}  // namespace
}  // namespace jax_ep::counting

NB_MODULE(_jax_ep_counting, module) {
  using namespace jax_ep::counting;
  using namespace nb::literals;
  nb::class_<Rank>(module, "Rank")
      .def(nb::init<Ids, const std::vector<int>&, int, int, int, int64_t, int>(), "ids"_a,
           "nodes"_a, "rank"_a, "channels"_a, "experts"_a, "hidden"_a, "capacity"_a)
      .def("plan_and_dispatch", &Rank::plan_and_dispatch, "fp8_block"_a, "with_weights"_a)
      .def("combine", &Rank::combine, "has_weights"_a)
      .def_prop_ro("channels", &Rank::channels);
}
