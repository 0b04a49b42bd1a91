#include "csrc/ops/dispatch.h"

#include <algorithm>

#include "csrc/host/formats.h"
#include "csrc/host/work_items.h"
#include "csrc/runtime/backend.h"

namespace jax_ep::host {
namespace {

struct RowOps {
  static constexpr bool kMayPlan = true, kHasWeightGrads = true;

  template <class Target>
  static void stage(const DispatchCall& call, const Step& step, Target target) {
    Values values(call.fp8.block ? step.tile.width : 0);
    for (int i = 0; i < step.tile.tokens; ++i) {
      std::byte* staged = target(i);
      if (!staged) continue;
      if (call.fp8.block) {
        Format{call.element}.read(own_token(call, step, i), values);
        Format{call.element, call.fp8}.write(staged, values);
        continue;
      }
      for (int j = 0; j < call.leaves; ++j) {
        const Span span = span_of(call, step.tile, j);
        std::copy_n(own_span(call.leaf[j], span, step.token(i)), span.bytes, staged + span.at);
      }
    }
  }

  static void pull(const DispatchCall& call, const Step& step) {
    const bool copies = call.element == Element::kByte || call.quantize;
    for (int source = 0; source < step.channel.layout().ranks; ++source) {
      for (int i = 0; i < step.tile.tokens; ++i) {
        if (!has_rows(call.routing, step, {source, i})) continue;
        const std::byte* staged = nullptr;
        if (is_staged(call, step, source) && !(staged = staged_token(step, source, i))) continue;
        (copies ? copy_rows : compute_rows)(call, step, {source, i}, staged);
      }
    }
  }

  static void copy_rows(const DispatchCall& call, const Step& step, WorkItem item,
                        const std::byte* staged) {
    for (int j = 0; j < call.leaves; ++j) {
      const Leaf& leaf = call.leaf[j];
      const Span span = span_of(call, step.tile, j);
      const std::byte* x = staged ? staged + span.at : own_span(leaf, span, step.token(item.i));
      for_each_row(call, step, item, [&](int, int64_t row, float) {
        std::copy_n(x, span.bytes, leaf.rows + row * leaf.row_bytes + span.from);
      });
    }
  }

  static void compute_rows(const DispatchCall& call, const Step& step, WorkItem item,
                           const std::byte* staged) {
    const Format rows{call.element};
    Values x(step.tile.width);
    Format{call.element, call.fp8}.read(staged ? staged : own_token(call, step, item.i), x);
    for_each_row(call, step, item, [&](int k, int64_t row, float weight) {
      const int64_t at = (row * call.width + step.tile.column) * size_of(call.element);
      if (call.has_rows()) rows.write(call.leaf[0].rows + at, x, weight);
      if (!call.wants_weight_grads) return;
      float dot = 0;
      rows.read(call.expert_output + at, x.size(),
                [&](int h, float value) { dot += x[h] * value; });
      step.weight_grads(item.source, item.i, call.routing.top_k)[k] += dot;
    });
  }
};

}  // namespace
}  // namespace jax_ep::host

void jax_ep::backend::dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small,
                               Part part, Stream) {
  const int channels = small.channels ? small.channels : comm.layout.channels;
  for (int channel = 0; channel < channels; ++channel) {
    run_dispatch<host::RowOps>(comm, channel, call, small, part);
  }
}
