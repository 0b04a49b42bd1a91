#include "csrc/ops/combine.h"

#include <algorithm>

#include "csrc/host/formats.h"
#include "csrc/host/work_items.h"
#include "csrc/runtime/backend.h"

namespace jax_ep::host {
namespace {

void add_to(Values& sum, const Format& format, const std::byte* row, float weight = 1) {
  format.read(row, sum.size(), [&](int h, float value) { sum[h] += weight * value; });
}

Format wire_of(const CombineCall& call) { return {call.wire, call.fp8}; }

// Of this rank's rows of a token.
Values sum_rows(const CombineCall& call, const Step& step, WorkItem item) {
  Values sum(step.tile.width);
  for_each_row(call, step, item, [&](int, int64_t row, float weight) {
    const int64_t at = (row * call.width + step.tile.column) * size_of(call.element);
    add_to(sum, {call.element}, call.rows + at, weight);
  });
  return sum;
}

struct RowOps {
  static void push_sums(const CombineCall& call, const Step& step) {
    for (int owner = 0; owner < step.channel.layout().ranks; ++owner) {
      for (int i = 0; i < step.tile.tokens; ++i) {
        std::byte* inbox = reserve_inbox(step, owner, i, has_rows(call.routing, step, {owner, i}));
        if (inbox) wire_of(call).write(inbox, sum_rows(call, step, {owner, i}));
      }
    }
  }

  template <bool kIsOwner, class Target>
  static void add_up(const CombineCall& call, const Step& step, int owner, const Inboxes& inboxes,
                     Target target) {
    const Format rows{call.element};
    for (int i = 0; i < step.tile.tokens; ++i) {
      if (!target(i)) continue;
      Values sum = sum_rows(call, step, {owner, i});
      for (int j = 0; j < inboxes.count; ++j) {
        const std::byte* row = j == inboxes.own ? nullptr : inboxes[j].find(i, step.tile);
        if (row) add_to(sum, wire_of(call), row);
      }
      if (kIsOwner && call.addend) add_to(sum, rows, call.addend + token_offset(call, step, i));
      (kIsOwner ? rows : wire_of(call)).write(target(i), sum);
    }
  }
};

}  // namespace
}  // namespace jax_ep::host

void jax_ep::backend::combine(const Comm& comm, const CombineCall& call, Stream) {
  for (int channel = 0; channel < comm.layout.channels; ++channel) {
    run_combine<host::RowOps>(comm, channel, call);
  }
}
