#include "csrc/ops/dispatch.h"

#include <algorithm>

#include "csrc/host/block.h"
#include "csrc/host/formats.h"
#include "csrc/host/work_items.h"
#include "csrc/runtime/backend.h"

namespace jax_ep::host {
namespace {

struct RowOps {
  static constexpr bool kMayPlan = true, kHasWeightGrads = true;

  static void stage(const DispatchCall& call, const ScatterStep& step) {
    for (int i = 0; i < step.tile.tokens; ++i) {
      for (int target = 0; target < step.targets(); ++target) {
        if (std::byte* staged = staged_row(call, step, i, target)) stage(call, step, i, staged);
      }
    }
  }

  static void stage(const DispatchCall& call, const Step& step, int i, std::byte* staged) {
    if (call.fp8.block) {
      Values values(step.tile.width);
      Format{call.element}.read(own_token(call, step, i), values);
      return Format{call.element, call.fp8}.write(staged, values);
    }
    for (int j = 0; j < call.leaves; ++j) {
      const Span span = span_of(call, step.tile, j);
      std::copy_n(own_span(call.leaf[j], span, step.token(i)), span.bytes, staged + span.at);
    }
  }

  static void make_rows(const DispatchCall& call, const ScatterStep& step) {
    const bool copies = call.element == Element::kByte || call.quantize;
    for_each_token(step, step.all_tokens(), [&](TokenOfRank token) {
      if (first_choice(call.routing, step, token) < 0) return;
      const bool is_in_section = is_staged(call, step, token.source);
      const std::byte* staged = is_in_section ? staged_token(step, token.source, token.i) : nullptr;
      if (staged || !is_in_section) (copies ? copy_rows : compute_rows)(call, step, token, staged);
    });
  }

  static void copy_rows(const DispatchCall& call, const ScatterStep& step, TokenOfRank token,
                        const std::byte* staged) {
    for (int j = 0; j < call.leaves; ++j) {
      const Leaf& leaf = call.leaf[j];
      const Span span = span_of(call, step.tile, j);
      const std::byte* x = staged ? staged + span.at : own_span(leaf, span, step.token(token.i));
      for_each_row(call, step, token, [&](int, int64_t row, float) {
        std::copy_n(x, span.bytes, leaf.rows + row * leaf.row_bytes + span.from);
      });
    }
  }

  static void compute_rows(const DispatchCall& call, const ScatterStep& step, TokenOfRank token,
                           const std::byte* staged) {
    const Format rows{call.element};
    Values x(step.tile.width);
    Format{call.element, call.fp8}.read(staged ? staged : own_token(call, step, token.i), x);
    for_each_row(call, step, token, [&](int k, int64_t row, float weight) {
      const int64_t at = (row * call.width + step.tile.column) * size_of(call.element);
      if (call.has_rows()) rows.write(call.leaf[0].rows + at, x, weight);
      if (!call.wants_weight_grads) return;
      float dot = 0;
      rows.read(call.expert_output + at, x.size(),
                [&](int h, float value) { dot += x[h] * value; });
      weight_grads_of(step, token.source, token.i, call.routing.top_k)[k] += dot;
    });
  }
};

}  // namespace
}  // namespace jax_ep::host

void jax_ep::backend::dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small,
                               Stream) {
  const int channels = small.channels ? small.channels : comm.layout.channels;
  for (int channel = 0; channel < channels; ++channel) {
    run_dispatch<host::RowOps>(comm, channel, call, small);
  }
}
