#include <algorithm>

#include "csrc/host/block.h"
#include "csrc/host/formats.h"
#include "csrc/host/work_items.h"
#include "csrc/ops/direct_combine.h"
#include "csrc/runtime/backend.h"

namespace jax_ep::host {
namespace {

void add_to(Values& sum, const Format& format, const std::byte* row, float weight = 1) {
  format.read(row, sum.size(), [&](int h, float value) { sum[h] += weight * value; });
}

Format wire_of(const CombineCall& call) { return {call.wire, call.fp8}; }

// Returns the sum of this rank's rows of a token.
Values sum_rows(const CombineCall& call, const Step& step, TokenOfRank token) {
  Values sum(step.tile.width);
  for_each_row(call, step, token, [&](int, int64_t row, float weight) {
    const int64_t at = (row * call.width + step.tile.column) * size_of(call.element);
    add_to(sum, {call.element}, call.rows + at, weight);
  });
  return sum;
}

struct RowOps {
  static void push_sums(const CombineCall& call, const ReduceStep& step) {
    for_each_token(step, step.tokens_added_elsewhere(), [&](TokenOfRank token) {
      std::byte* inbox = step.reserve_inbox(token, first_choice(call.routing, step, token));
      if (inbox) wire_of(call).write(inbox, sum_rows(call, step, token));
    });
  }

  template <bool kIsOwner>
  static void add_up(const CombineCall& call, const ReduceStep& step) {
    const Format rows{call.element};
    for_each_token(step, step.tokens_added_here(), [&](TokenOfRank token) {
      Values sum = sum_rows(call, step, token);
      bool has_terms = first_choice(call.routing, step, token) >= 0;
      for (int sender = 0; sender < step.senders(); ++sender) {
        const std::byte* sent = step.sent_sum(token, sender);
        if (sent) add_to(sum, wire_of(call), sent);
        has_terms |= sent != nullptr;
      }
      const int64_t offset = token_offset(call, step, token.i);
      std::byte* total = kIsOwner ? call.y + offset : step.reserve_total(token, has_terms);
      if (!total) return;
      if (kIsOwner && call.addend) add_to(sum, rows, call.addend + offset);
      (kIsOwner ? rows : wire_of(call)).write(total, sum);
    });
  }
};

struct DirectRowOps {
  static void push_rows(const CombineCall& call, const Step& step, const DirectLists& lists) {
    std::for_each_n(lists.copy, lists.copies, [&](const RowCopy& row) {
      std::copy_n(row.from, step.tile.width * size_of(call.element), row.to);
    });
  }

  static void add_terms(const CombineCall& call, const Step& step, const DirectLists& lists) {
    const Format rows{call.element};
    const int top_k = call.routing.top_k;
    std::vector<std::byte> wire(sizeof(float) * step.tile.width);
    for (int i = 0; i < step.tile.tokens; ++i) {
      Values total(step.tile.width), of_rank = total;
      std::for_each_n(lists.terms + i * top_k, top_k, [&](const Term& term) {
        if (term.row && (!term.arrived || *term.arrived)) {
          add_to(of_rank, rows, term.row, term.weight);
        }
        if (!term.is_last_of_its_rank) return;
        const Format format{term.arrived ? call.wire : Element::kFloat32};
        format.write(wire.data(), of_rank);
        add_to(total, format, wire.data());
        std::fill(of_rank.begin(), of_rank.end(), 0);
      });
      if (call.addend) add_to(total, rows, call.addend + token_offset(call, step, i));
      rows.write(call.y + token_offset(call, step, i), total);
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

void jax_ep::backend::direct_combine(const Comm& comm, const CombineCall& call, Stream) {
  for (int channel = 0; channel < comm.layout.channels; ++channel) {
    run_direct_combine<host::DirectRowOps>(comm, channel, call);
  }
}
