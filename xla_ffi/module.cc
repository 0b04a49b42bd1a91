// The Python face of a backend. It is built once for each, under the name JAX_EP_MODULE.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/jobs.h"
#ifdef JAX_EP_NVSHMEM
#include "csrc/nvshmem/heap.h"
#endif

namespace nb = nanobind;
using namespace jax_ep;

namespace {

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

void connect(Endpoint& endpoint, int rank, int position, const std::vector<nb::bytes>& addresses,
             const std::vector<int>& nodes, const std::vector<int>& processes,
             const std::vector<uintptr_t>& symmetric, int queues, double timeout) {
  Membership membership{rank, position, {}, nodes, processes, symmetric, queues, timeout};
  for (const nb::bytes& address : addresses) {
    membership.addresses.emplace_back(address.c_str(), address.size());
  }
  const nb::gil_scoped_release release;
  endpoint.connect(membership);
}

// `groups` gives the node of each rank of each group that is to have this layout.
Layout make_layout(const std::vector<std::vector<int>>& groups, int channels, int max_tokens,
                   int max_top_k, int64_t row_bytes) {
  return Layout::make(groups.at(0).size(), channels, max_tokens, max_top_k, row_bytes,
                      Extent::of(groups));
}

void bind(nb::module_& module) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

  module.attr("JAXLIB_HEADERS") = JAX_EP_JAXLIB_VERSION;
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

#ifdef JAX_EP_NVSHMEM
  module.def("attach", heap::attach, without_gil);
  module.def("heap_allocate", heap::allocate, without_gil);
  module.def("heap_free", heap::release, without_gil);
  module.def("free_bytes", heap::free_bytes);
  module.def("heap_peer", heap::peer);
#endif

  nb::class_<Layout>(module, "Layout")
      .def(nb::new_(&make_layout))
      .def_ro("total_bytes", &Layout::total_bytes);

  nb::class_<Endpoint>(module, "Endpoint")
      .def_static("obtain", &Endpoint::obtain, nb::rv_policy::reference)
      .def_static("all", &Endpoint::all, nb::rv_policy::reference)
      .def("allocate", [](Endpoint& endpoint,
                          uintptr_t symmetric) { return to_bytes(endpoint.allocate(symmetric)); })
      .def("connect", connect)
      .def("disconnect", &Endpoint::disconnect, without_gil)
      .def("release", &Endpoint::release, without_gil)
      .def("traffic", &Endpoint::traffic, without_gil)
      .def("bytes_shared", &Endpoint::bytes_shared, without_gil)
      .def("uses", &Endpoint::uses)
      .def("stop", &Endpoint::stop, without_gil)
      .def("fault", &Endpoint::fault, without_gil);
}

}  // namespace

// The second macro expands JAX_EP_MODULE before nanobind pastes it into names.
#define JAX_EP_DEFINE(name) \
  NB_MODULE(name, module) { bind(module); }
JAX_EP_DEFINE(JAX_EP_MODULE)
