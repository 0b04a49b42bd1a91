#include <algorithm>
#include <type_traits>
#include <vector>

#include "csrc/backend.h"
#include "csrc/host/floats.h"
#include "csrc/host/visits.h"

namespace jax_ep::host {
namespace {

using Sum = std::vector<float>;

template <class T>
void add_to(Sum& sum, const T* row, float weight) {
  for (size_t h = 0; h < sum.size(); ++h) sum[h] += weight * float(row[h]);
}

template <class T>
void store(const Sum& sum, T* row) {
  for (size_t h = 0; h < sum.size(); ++h) row[h] = T(sum[h]);
}

template <class T, class Wire>
struct Mover {
  // Sums this rank's rows of one of `owner`'s tokens. False if it has none.
  static bool sum_rows(const CombineCall& call, const Step<Team>& step, int owner, int i,
                       Sum& sum) {
    bool any = false;
    std::fill(sum.begin(), sum.end(), 0.0f);
    for_each_row(call, step, owner, i, [&](int, int64_t row, float weight) {
      const T* rows = reinterpret_cast<const T*>(call.rows);
      add_to(sum, rows + row * call.width + step.tile.column, weight);
      any = true;
    });
    return any;
  }

  static Wire* partial(std::byte* section, const Tile& tile, int i) {
    return reinterpret_cast<Wire*>(section + kTileTokens) + i * tile.pitch;
  }

  static void send_partials(const CombineCall& call, const Step<Team>& step) {
    Sum sum(step.tile.width);
    for (int distance = 1; distance < step.channel.layout().ranks; ++distance) {
      const int owner = step.channel.peer(distance);
      std::byte* section = step.channel.section(owner, step.channel.rank(), step.number);
      for (int i = 0; i < step.tile.tokens; ++i) {
        const bool any = sum_rows(call, step, owner, i, sum);
        section[i] = std::byte{any};
        if (any) store(sum, partial(section, step.tile, i));
      }
    }
  }

  static void add_partials(const CombineCall& call, const Step<Team>& step) {
    const int rank = step.channel.rank();
    Sum sum(step.tile.width);
    for (int i = 0; i < step.tile.tokens; ++i) {
      sum_rows(call, step, rank, i, sum);
      for (int writer = 0; writer < step.channel.layout().ranks; ++writer) {
        if (writer == rank) continue;
        std::byte* section = step.channel.section(rank, writer, step.number);
        if (section[i] != std::byte{0}) add_to(sum, partial(section, step.tile, i), 1.0f);
      }
      store(sum, reinterpret_cast<T*>(call.y) + step.token(i) * call.width + step.tile.column);
    }
  }
};

}  // namespace
}  // namespace jax_ep::host

void jax_ep::backend::combine(const Group& group, const CombineCall& call, Stream) {
  host::with_float(call.element, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const auto run = call.wire == call.element ? run_combine<host::Team, host::Mover<T, T>>
                                               : run_combine<host::Team, host::Mover<T, float>>;
    for (int channel = 0; channel < group.layout.channels; ++channel) run(group, channel, call);
  });
}
