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
    for_each_token(step, step.tokens_added_here(kIsOwner), [&](TokenOfRank token) {
      Values sum = sum_rows(call, step, token);
      bool has_terms = first_choice(call.routing, step, token) >= 0;
      for (int sender = 0; sender < step.senders(kIsOwner); ++sender) {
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
  static void copy_rows(const CombineCall& call, const Step& step, const DirectLists& lists) {
    std::for_each_n(lists.copy, lists.copies, [&](const RowCopy& row) {
      std::copy_n(row.from, step.tile.width * size_of(call.element), row.to);
    });
  }

  static void add_terms(const CombineCall& call, const Step& step, const DirectLists& lists) {
    const Format rows{call.element};
    const int top_k = call.routing.top_k;
    std::vector<std::byte> wire(sizeof(float) * step.tile.width);
    // Adds `sum` to `to`, rounded if it `travels`, and then empties it.
    const auto pass_on = [&](Values& sum, Values& to, bool travels) {
      const Format format{travels ? call.wire : Element::kFloat32};
      format.write(wire.data(), sum);
      add_to(to, format, wire.data());
      std::fill(sum.begin(), sum.end(), 0);
    };
    for (int i = 0; i < step.tile.tokens; ++i) {
      Values total(step.tile.width), of_node = total, of_rank = total;
      std::for_each_n(lists.terms + i * top_k, top_k, [&](const Term& term) {
        if (term.row && (!term.mark || *term.mark)) {
          add_to(of_rank, rows, term.row, term.weight);
        }
        if (!term.is_last_of_its_rank) return;
        pass_on(of_rank, term.is_remote ? of_node : total, term.rank_sum_travels);
        if (term.is_remote && term.is_last_of_its_node) pass_on(of_node, total, true);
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
