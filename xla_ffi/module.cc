// The Python bindings. They are built once for each native module, under the name JAX_EP_MODULE.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <sstream>

#include "csrc/common/traffic.h"
#include "csrc/transport/heap.h"
#include "xla_ffi/jobs.h"

namespace nb = nanobind;
using namespace jax_ep;

namespace {

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

EpochConfig make_epoch_config(int rank, int position, const std::vector<nb::bytes>& addresses,
                              const std::vector<int>& nodes, const std::vector<int>& processes,
                              const std::vector<uintptr_t>& symmetric, int queues, double timeout,
                              uint64_t first_step) {
  EpochConfig config{rank, position, {}, nodes, processes, symmetric, queues, timeout, first_step};
  for (const nb::bytes& address : addresses) {
    config.addresses.emplace_back(address.c_str(), address.size());
  }
  return config;
}

nb::bytes prepare(Endpoint& endpoint, int index, uintptr_t symmetric, bool is_spare) {
  std::string address;
  {
    const nb::gil_scoped_release release;
    address = endpoint.prepare(index, symmetric, is_spare);
  }
  return to_bytes(address);
}

// Returns the nanoseconds waited for each peer, each local expert's rows, and the excluded choices.
auto stats(Endpoint& endpoint, bool reset) {
  const auto counts = endpoint.stats(reset);
  return std::tuple{
      std::vector<uint64_t>(counts->waited_ns, counts->waited_ns + endpoint.layout().ranks),
      std::vector<uint64_t>(counts->rows, counts->rows + counts->local_experts),
      counts->excluded_choices};
}

// Returns the operation, and a name and a value for each size.
auto describe_sizes(uint64_t fingerprint) {
  const Description call = describe_call(fingerprint);
  std::vector<std::pair<std::string, std::string>> sizes;
  for (const auto& [name, value] : call.sizes) {
    std::ostringstream text;
    if (std::string_view(name) == "dtype") {
      text << static_cast<xla::ffi::DataType>(value);
    } else {
      text << value;
    }
    sizes.emplace_back(name, text.str());
  }
  return std::pair{std::string(call.operation), sizes};
}

// `groups[g][r]` is the node of rank r in group g. All those groups share the layout.
Layout make_layout(const std::vector<std::vector<int>>& groups, int channels, int max_tokens,
                   int max_top_k, int64_t row_bytes, bool recovers) {
  return Layout::make(groups.at(0).size(), channels, max_tokens, max_top_k, row_bytes,
                      Extent::of(groups), recovers);
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // Endpoints are never destroyed.
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

  module.attr("JAXLIB_HEADERS") = JAX_EP_JAXLIB_VERSION;
  module.attr("CUDA_MAJOR") = JAX_EP_CUDA_MAJOR;
  module.attr("CALL_FORMAT") = xla_ffi::kCallFormat;
  module.attr("CLOSED_TEXT") = xla_ffi::kClosedText;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_TOP_K") = kMaxTopK;
  module.attr("MAX_TOKENS") = kMaxTokens;
  module.attr("MAX_COUNTS") = kMaxCounts;
  module.attr("PIECE") = kPiece;
  module.attr("MAX_LEAVES") = kMaxLeaves;
  module.attr("MAX_CHANNELS") = kMaxChannels;

  module.def("handlers", [] {
    nb::dict capsules;
    for (const auto& [name, handler] : xla_ffi::handlers()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
  module.def("describe", [](int device) {
    const backend::DeviceInfo info = backend::describe(device);
    return nb::make_tuple(to_bytes(info.identity), info.multiprocessors);
  });
  module.def("plan_scratch_words", plan_scratch_words);
  module.def("is_small_plan", is_small_plan);
  module.def("describe_call", describe_sizes);

#ifdef JAX_EP_HAS_HEAP
  module.def("heap_unique_id", [] { return to_bytes(heap::make_unique_id()); });
  module.def("heap_start", [](int device, const nb::bytes& id, int process, int processes) {
    const std::string bytes(id.c_str(), id.size());
    const nb::gil_scoped_release release;
    heap::start(device, bytes, process, processes);
  });
  module.def("is_gpu_initiated", heap::is_gpu_initiated);
  module.def("heap_can_grow", heap::can_grow);
  module.def("heap_allocate", heap::allocate, without_gil);
  module.def("heap_free", heap::release, without_gil);
  module.def("free_bytes", heap::free_bytes);
  module.def("heap_peer", heap::peer);
#endif

  nb::class_<Traffic>(module, "Traffic")
      .def_ro("call", &Traffic::call)
      .def_ro("messages", &Traffic::messages)
      .def_ro("bytes", &Traffic::bytes);

  nb::class_<Layout>(module, "Layout")
      .def(nb::new_(&make_layout))
      .def("count_traffic", count_traffic)
      .def_ro("channels", &Layout::channels)
      .def_prop_ro("spans_nodes", &Layout::spans_nodes)
      .def_ro("total_bytes", &Layout::total_bytes);

  nb::class_<EpochConfig>(module, "EpochConfig").def(nb::new_(&make_epoch_config));

  nb::class_<BarrierState>(module, "BarrierState")
      .def_ro("entered", &BarrierState::entered)
      .def_ro("next", &BarrierState::next)
      .def_ro("result", &BarrierState::result)
      .def_ro("can_resume", &BarrierState::can_resume);

  nb::enum_<FaultKind>(module, "FaultKind")
      .value("timeout", FaultKind::kTimeout)
      .value("mismatch", FaultKind::kMismatch)
      .value("overlap", FaultKind::kOverlap)
      .value("wrong_mesh", FaultKind::kWrongMesh)
      .value("closed", FaultKind::kClosed)
      .value("stray_put", FaultKind::kStrayPut)
      .value("failed_plan", FaultKind::kFailedPlan)
      .value("abandoned", FaultKind::kAbandoned);

  nb::enum_<LinkFault>(module, "LinkFault")
      .value("none", LinkFault::kNone)
      .value("no_signal", LinkFault::kNoSignal)
      .value("bad_write", LinkFault::kBadWrite)
      .value("bad_read", LinkFault::kBadRead);

  nb::class_<Fault>(module, "Fault")
      .def_ro("kind", &Fault::kind)
      .def_ro("peer", &Fault::peer)
      .def_ro("call", &Fault::call)
      .def_ro("theirs", &Fault::theirs);

  nb::class_<Endpoint>(module, "Endpoint")
      .def_static("obtain", &Endpoint::obtain, nb::rv_policy::reference)
      .def_static("all", &Endpoint::all, nb::rv_policy::reference)
      .def("wait", &Endpoint::wait, without_gil)
      .def("connect", &Endpoint::connect, without_gil)
      .def("disconnect", &Endpoint::disconnect, without_gil)
      .def("send_link_checks", &Endpoint::send_link_checks, without_gil)
      .def("verify_link_checks", &Endpoint::verify_link_checks, without_gil)
      .def("stats", stats, without_gil)
      .def("traffic", &Endpoint::traffic, without_gil)
      .def("bytes_shared", &Endpoint::bytes_shared, without_gil)
      .def("prepare", prepare)
      .def("map_node", &Endpoint::map_node, without_gil)
      .def("release", &Endpoint::release, without_gil)
      .def("bytes_held", &Endpoint::bytes_held, without_gil)
      .def("fault", &Endpoint::fault)
      .def("skips", &Endpoint::skips)
      .def("stop", &Endpoint::stop, without_gil)
      .def("halt", &Endpoint::halt, without_gil)
      .def("resume", &Endpoint::resume, without_gil)
      .def("uses", &Endpoint::uses);
}

}  // namespace

// The second macro expands JAX_EP_MODULE before nanobind pastes it into names.
#define JAX_EP_DEFINE(name) \
  NB_MODULE(name, module) { bind(module); }
JAX_EP_DEFINE(JAX_EP_MODULE)
