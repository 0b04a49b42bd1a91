// The Python face of a backend. It is built once for each, under the name JAX_EP_MODULE.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/jobs.h"

namespace nb = nanobind;
using namespace jax_ep;

namespace {

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

void connect(Endpoint& endpoint, const std::vector<nb::bytes>& addresses, int rank, int position,
             double timeout) {
  std::vector<std::string> strings;
  for (const nb::bytes& address : addresses) strings.emplace_back(address.c_str(), address.size());
  const nb::gil_scoped_release release;
  endpoint.connect(strings, rank, position, timeout);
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

  nb::class_<Layout>(module, "Layout")
      .def(nb::new_(&Layout::make))
      .def_ro("total_bytes", &Layout::total_bytes);

  nb::class_<Endpoint>(module, "Endpoint")
      .def_static("obtain", &Endpoint::obtain, nb::rv_policy::reference)
      .def_static("all", &Endpoint::all, nb::rv_policy::reference)
      .def("allocate", [](Endpoint& endpoint) { return to_bytes(endpoint.allocate()); })
      .def("connect", connect)
      .def("disconnect", &Endpoint::disconnect, without_gil)
      .def("release", &Endpoint::release, without_gil)
      .def("uses", &Endpoint::uses)
      .def("stop", &Endpoint::stop, without_gil)
      .def("fault", &Endpoint::fault, without_gil);
}

}  // namespace

// The second macro expands JAX_EP_MODULE before nanobind pastes it into names.
#define JAX_EP_DEFINE(name) \
  NB_MODULE(name, module) { bind(module); }
JAX_EP_DEFINE(JAX_EP_MODULE)
