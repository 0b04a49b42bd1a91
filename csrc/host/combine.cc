#include <algorithm>
#include <type_traits>
#include <vector>

#include "csrc/backend.h"
#include "csrc/combining.h"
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

template <class T, class W>
struct Mover {
  using Row = T;
  using Wire = W;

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

  static void send_sums(const CombineCall& call, const Step<Team>& step) {
    Sum sum(step.tile.width);
    for (int owner = 0; owner < step.channel.layout().ranks; ++owner) {
      const Section inbox = inbox_for(step, owner);
      for (int i = 0; inbox.base && i < step.tile.tokens; ++i) {
        const bool any = sum_rows(call, step, owner, i, sum);
        inbox.place(i) = any ? i + 1 : 0;
        if (any) store(sum, reinterpret_cast<Wire*>(inbox.row(i + 1, step.tile)));
      }
    }
  }

  template <class Out, class Target>
  static void add_up(const CombineCall& call, const Step<Team>& step, int owner,
                     const Inboxes& inboxes, Target target) {
    Sum sum(step.tile.width);
    for (int i = 0; i < step.tile.tokens; ++i) {
      if (!target(i)) continue;
      sum_rows(call, step, owner, i, sum);
      for (int j = 0; j < inboxes.count; ++j) {
        const std::byte* row = j == inboxes.own ? nullptr : inboxes[j].find(i, step.tile);
        if (row) add_to(sum, reinterpret_cast<const Wire*>(row), 1.0f);
      }
      store(sum, reinterpret_cast<Out*>(target(i)));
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
