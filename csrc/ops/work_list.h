// The work that the protocol hands to a backend's warps. A work item is one token of one rank, with
// a list of entries: in a dispatch the rows to write, and in a combine the terms to add.
#pragma once

#include "csrc/ops/leaves.h"

namespace jax_ep {

struct WorkItem {
  std::byte* peer;  // Where the token is read from, or its sum is written to.
  TokenOfRank token;
  int16_t first, size;  // Its entries in the `WorkList`.
};

template <class Entry, int kMostEntries>
struct WorkList {
  static constexpr int kItems = kBatchTokens, kEntries = kMostEntries;

  int size;
  int tasks_taken;
  WorkItem items[kItems];
  Entry entries[kEntries];
  uint8_t choices[kEntries];  // In one node, which of its token's choices a row is.

  JAX_EP_DEVICE static WorkList& get() { return Block::template workspace<WorkList>(); }
};

// A term of a sum: one of the experts' rows, a sum that another rank has sent, or the addend.
struct alignas(16) Summand {
  const std::byte* row;
  float weight;
  bool was_sent;
};

// The first leaves room in the workspace for the dot products of a dispatch.
using RowList = WorkList<RowEntry, kBatchRows>;
using SumList = WorkList<Summand, 1536>;
static_assert(SumList::kEntries >= kMaxTopK + kMaxRanks + 1);

JAX_EP_DEVICE TokenRows rows_of(const WorkItem& item) {
  return {item.peer, item.token.i, RowList::get().entries + item.first, item.size};
}

}  // namespace jax_ep
