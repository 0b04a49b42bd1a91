// A large plan in one node takes three launches, so each phase ends before the next begins.
//
// 1. Count: a rank publishes its choices' keys and its counts for each expert, piece by piece.
// 2. Lay out: one block meets the peers, pulls their counts for its experts, and sizes the groups.
// 3. Assign: every key for one of this rank's experts becomes a row.
#pragma once

#include "csrc/ops/expert_offsets.h"

namespace jax_ep {

// One rank's keys and counts. The other ranks pull them.
struct PlanArea {
  uint32_t* keys;
  uint16_t* counts;  // [E + 1, pieces]: each expert's choices in a piece, then the invalid ids.

  JAX_EP_DEVICE PlanArea(std::byte* base, int choices)
      : keys(reinterpret_cast<uint32_t*>(base)),
        counts(reinterpret_cast<uint16_t*>(keys + choices)) {}
};

JAX_EP_DEVICE PlanArea plan_area(const Comm& comm, const PlanCall& call, std::byte* buffer,
                                 int parity) {
  return {comm.layout.plan(buffer, parity), call.routing.tokens * call.routing.top_k};
}

// Checks that the call may begin. Block 0 runs it in phase 1, before the call signals any peer.
JAX_EP_DEVICE void begin_plan(const Comm& comm, const PlanCall& call) {
  Control& control = *comm.control;
  const Channel channel(comm, 0, call.fingerprint);
  if (!begin_call(channel, true)) return;
  if (*call.position != control.position) {
    refuse_mesh(channel, call);
    fail_call(channel);
    return;
  }
  if (Block::thread() == 0 && Atomics::compare_and_swap(&control.planning, 0, 1) != 0) {
    record_fault(channel, FaultKind::kOverlap);
  }
  end_launch(channel);
}

// Runs phase 1. The pieces are shared among `blocks` blocks, of which this is `block`.
JAX_EP_DEVICE void count_choices(const Comm& comm, const PlanCall& call, int block, int blocks) {
  Control& control = *comm.control;
  if (block == 0) begin_plan(comm, call);
  if (!Block::all(control.open && !Atomics::load_relaxed(&control.fault))) return;
  // Planning counts as a call on channel 0, so that channel's parity selects the area.
  const Route& own = control.epoch.topology.routes[control.epoch.topology.rank];
  const PlanArea area = plan_area(comm, call, own.buffer, control.counters[0].calls % 2);
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  for (int piece = block; piece < pieces; piece += blocks) {
    count_piece(
        call, piece, [&](int bin, int count) { area.counts[bin * pieces + piece] = count; },
        [&](int choice, int bin, int index) {
          area.keys[choice] = make_key(call, choice, bin, index);
        });
  }
}

// Phase 2 leaves the keys' parity in the first word of the scratch, or this value after a fault.
constexpr int32_t kNoParity = -1;

JAX_EP_DEVICE ExpertOffsets groups_of(const Comm& comm, const PlanCall& call) {
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  return {call, comm.layout.ranks, pieces, call.scratch + 1, call.counts, call.routing.gaps};
}

// Runs the step after which every rank's PlanArea can be read. Returns false on a fault. Phase 1
// was an earlier launch, so the releases of this step also cover its writes.
JAX_EP_DEVICE bool share_plan(Channel& channel) {
  signal_node(channel, 0);
  if (!wait_for_node(channel, 0)) return false;
  channel.advance(1);
  return true;
}

// Runs phase 2. After a fault, it makes a plan with no tokens.
JAX_EP_DEVICE void lay_out_rows(const Comm& comm, const PlanCall& call) {
  Channel channel(comm, 0, call.fingerprint);
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  const bool ok = begin_call(channel, true) && end_call(channel, share_plan(channel));
  const auto count = [&](int source, int row, int piece) -> int {
    const Route route = channel.route(source);
    if (!ok || route.is_excluded()) return 0;
    return plan_area(comm, call, route.buffer, channel.parity()).counts[row * pieces + piece];
  };
  const ExpertOffsets groups = groups_of(comm, call);
  const int needed = groups.size<4>(channel.rank(), count);
  if (!ok) groups.pad_evenly();
  const auto own = [&](int row, int piece) { return count(channel.rank(), row, piece); };
  const int invalid = block_sum(pieces, [&](int piece) { return own(call.experts, piece); });
  const int excluded = count_excluded(channel, call, pieces, own);
  groups.publish(channel, needed, invalid, excluded);
  if (Block::thread() != 0) return;
  *call.scratch = ok ? channel.parity() : kNoParity;
  if (!ok) mark_failed(call);
}

// Runs phase 3, as thread `thread` of `threads`. It may read the peers' keys with no acquire of its
// own, because phase 2 did the acquires in an earlier launch.
JAX_EP_DEVICE void assign_rows(const Comm& comm, const PlanCall& call, int thread, int threads) {
  if (thread == 0) comm.control->planning = 0;
  const Topology& topology = comm.control->epoch.topology;
  const ExpertOffsets groups = groups_of(comm, call);
  const int parity = *call.scratch, rank = topology.rank;
  const int choices = call.routing.tokens * call.routing.top_k;
  map_in_runs<8>(
      comm.layout.ranks * choices, thread, threads,
      [&](int i) {
        const Route route = topology.routes[i / choices];
        if (parity == kNoParity || route.is_excluded()) return kNoKey;
        return plan_area(comm, call, route.buffer, parity).keys[i % choices];
      },
      [&](int i, uint32_t key) {
        return groups.row_of(rank, i / choices, i % choices / kPiece, key);
      },
      [&](int i, int row) { call.routing.row_of[i] = row; });
  groups.label_rows(thread, threads);
  JAX_EP_NO_UNROLL
  for (int i = thread; parity == kNoParity && i < choices; i += threads) {
    call.routing.rank_of[i] = -1;
  }
}

}  // namespace jax_ep
