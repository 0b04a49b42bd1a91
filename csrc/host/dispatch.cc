#include "csrc/host/dispatch.h"

#include <algorithm>
#include <type_traits>

#include "csrc/backend.h"
#include "csrc/host/floats.h"
#include "csrc/host/visits.h"

namespace jax_ep::host {
namespace {

// T is std::byte for a plain copy.
template <class T>
struct Mover {
  static void copy(const DispatchCall& call, const Step<Team>& step, Section to, bool packed) {
    for (int i = 0; i < step.tile.tokens; ++i) {
      std::byte* row = packed ? to.find(i, step.tile) : to.row(i + 1, step.tile);
      if (row) std::copy_n(own_token(call, step, i), step.tile.bytes, row);
    }
  }

  static void deliver(const DispatchCall& call, const Step<Team>& step) {
    for (int source = 0; source < step.channel.layout().ranks; ++source) {
      for (int i = 0; i < step.tile.tokens; ++i) deliver_token(call, step, source, i);
    }
  }

  static void deliver_token(const DispatchCall& call, const Step<Team>& step, int source, int i) {
    const int width = step.tile.width;
    const T* x = reinterpret_cast<const T*>(find_token(call, step, source, i));
    if (!x) return;
    for_each_row(call, step, source, i, [&](int k, int64_t row, [[maybe_unused]] float weight) {
      const int64_t at = row * call.width + step.tile.column;
      if constexpr (std::is_same_v<T, std::byte>) {
        std::copy_n(x, width, call.rows + at);
      } else {
        if (call.weighted) {
          T* out = reinterpret_cast<T*>(call.rows) + at;
          for (int h = 0; h < width; ++h) out[h] = T(weight * float(x[h]));
        }
        if (call.probed) {
          const T* probe = reinterpret_cast<const T*>(call.probe) + at;
          float dot = 0;
          for (int h = 0; h < width; ++h) dot += float(x[h]) * float(probe[h]);
          step.dots(source, i, call.routing.top_k)[k] += dot;
        }
      }
    });
  }
};

}  // namespace

void dispatch_part(const Group& group, const DispatchCall& call, Part part) {
  const auto run = [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    for (int channel = 0; channel < group.layout.channels; ++channel) {
      run_dispatch<Team, Mover<T>>(group, channel, call, part);
    }
  };
  if (call.element == Element::kByte) return run(static_cast<std::byte*>(nullptr));
  with_float(call.element, run);
}

}  // namespace jax_ep::host

void jax_ep::backend::dispatch(const Group& group, const DispatchCall& call, Stream) {
  host::dispatch_part(group, call, Part::kWhole);
}
