// The three phases of planning. Each ends before the next begins.
//
// 1. Number: a rank publishes, piece by piece, its choices' tickets and its counts for each expert.
//    The backends supply this phase.
// 2. Lay out: one team meets the peers, reads their counts for its experts and sizes the groups.
// 3. Assign: every ticket for one of this rank's experts becomes a row.
#pragma once

#include "csrc/calls.h"
#include "csrc/courier.h"
#include "csrc/scan.h"

namespace jax_ep {

// A ticket is expert * kPiece + the choice's place among those for that expert in its piece.
constexpr uint32_t kNoTicket = ~0u;

// What a rank publishes, and sends to its gateway in each other node.
struct PlanArea {
  uint32_t* tickets;  // [T * K]
  uint16_t*
      counts;  // [E + 1, pieces]: each expert's choices in a piece. Row E has the invalid ids.

  JAX_EP_WORKER PlanArea(const Layout& layout, const PlanCall& call, const Route& route, int parity)
      : tickets(reinterpret_cast<uint32_t*>(layout.plan(route.buffer, parity, route.lane))),
        counts(reinterpret_cast<uint16_t*>(tickets + call.routing.tokens * call.routing.top_k)) {}
};

// The row of the counts that an id falls in: its expert, E if it is invalid, or -1 for none.
JAX_EP_WORKER int count_row(int32_t id, int experts) {
  return id >= -1 && id < experts ? id : experts;
}

// Ends phase 1 for one choice, which is the `place`-th in its row of the counts and its piece.
JAX_EP_WORKER void issue_ticket(const PlanCall& call, const PlanArea& area, int choice, int row,
                                int place) {
  const bool is_routed = row >= 0 && row < call.experts;
  area.tickets[choice] = is_routed ? row * kPiece + place : kNoTicket;
  call.routing.rank_of[choice] = is_routed ? row / call.routing.local_experts : -1;
}

// Whether phase 1 may touch the buffers.
JAX_EP_WORKER bool is_usable(const Control& control) { return control.open && !control.fault.kind; }

// Planning is a call on channel 0, and alternates between two copies as that channel's weights do.
JAX_EP_WORKER PlanArea own_plan_area(const Group& group, const PlanCall& call) {
  const Control& control = *group.control;
  const Route& own = control.topology.routes[control.topology.rank];
  return {group.layout, call, own, static_cast<int>(control.progress[0].calls % 2)};
}

// One team runs this as part of phase 1, before anything of the call is signalled.
template <class Team>
JAX_EP_WORKER void begin_plan(const Group& group, const PlanCall& call) {
  Control& control = *group.control;
  Channel<Team> channel(group, 0, call.fingerprint);
  if (!channel.enter(true)) return;
  if (*call.position != control.position) {
    // The peers may be in their right places, and need not wait for the deadline to learn of it.
    const Channel<Team> refusal(group, 0, kWrongMeshFingerprint);
    Courier(refusal).post_hello();
    refusal.signal(0);
    if (Team::thread() == 0) channel.fail(FaultKind::kWrongMesh, -1, *call.position);
  }
  if (Team::thread() == 0 && Team::swap_if(&control.planning, 0, 1) != 0) {
    channel.fail(FaultKind::kOverlap);
  }
  channel.leave(0);
}

// What phase 2 leaves for phase 3.
struct PlanScratch {
  static constexpr int32_t kFailed = -1;

  int32_t* parity;  // Of the copy that holds the tickets, or kFailed.
  int32_t* totals;  // [L, R, pieces] and one more: the choices that come before, in row order.
  int pieces, per_expert;

  JAX_EP_WORKER PlanScratch(const Layout& layout, const PlanCall& call)
      : parity(call.scratch),
        totals(call.scratch + 1),
        pieces(count_pieces(call.routing.tokens, call.routing.top_k)),
        per_expert(layout.ranks * pieces) {}

  JAX_EP_WORKER int wanted(int l) const {
    return totals[(l + 1) * per_expert] - totals[l * per_expert];
  }
};

// Totals the peers' counts for this rank's experts. After a fault there are none.
template <class Team>
JAX_EP_WORKER void gather_counts(const Channel<Team>& channel, const PlanCall& call,
                                 const PlanScratch& scratch, bool ok) {
  const auto count = [&](int source, int row, int piece) -> int {
    const PlanArea area(channel.layout(), call, channel.route(source), channel.parity());
    return area.counts[row * scratch.pieces + piece];
  };
  const int size = call.routing.local_experts * scratch.per_expert;
  const int first_expert = channel.rank() * call.routing.local_experts;
  const int total = team_scan<Team, 8>(
      size,
      [&](int i) {
        const int expert = first_expert + i / scratch.per_expert, rest = i % scratch.per_expert;
        if (!ok || expert >= call.experts) return 0;
        return count(rest / scratch.pieces, expert, rest % scratch.pieces);
      },
      [&](int i, int before) { scratch.totals[i] = before; });
  const int invalid = team_sum<Team>(ok ? scratch.pieces : 0, [&](int piece) {
    return count(channel.rank(), call.experts, piece);
  });
  if (Team::thread() == 0) {
    scratch.totals[size] = total;
    *scratch.parity = ok ? channel.parity() : PlanScratch::kFailed;
    *call.num_invalid = invalid;
  }
  Team::sync();
}

// Cuts the groups to the capacity: all to one level, the highest that fits, and then one more block
// of `align` rows to each of the first groups that were cut. Rewrites `counts`.
template <class Team>
JAX_EP_WORKER void cut_groups(const PlanCall& call, const PlanScratch& scratch) {
  const int groups = call.routing.local_experts, room = call.routing.capacity / call.align;
  const auto blocks = [&](int l) { return ceil_div(scratch.wanted(l), call.align); };
  const auto blocks_at = [&](int level) {
    return team_sum<Team>(groups, [&](int l) { return lesser(blocks(l), level); });
  };
  int level = 0;
  for (int top = room; level < top;) {
    const int middle = top - (top - level) / 2;
    if (blocks_at(middle) <= room) {
      level = middle;
    } else {
      top = middle - 1;
    }
  }
  const int spare = room - blocks_at(level);
  team_scan<Team, 1>(
      groups, [&](int l) { return int{blocks(l) > level}; },
      [&](int l, int cut_before) {
        call.counts[l] = lesser(scratch.wanted(l), (level + (cut_before < spare)) * call.align);
      });
}

// Thread i handles the same groups in every loop here and in `cut_groups`.
template <class Team>
JAX_EP_WORKER void size_groups(const PlanCall& call, const PlanScratch& scratch) {
  const Routing& routing = call.routing;
  const int groups = routing.local_experts;
  const int needed = team_sum<Team>(groups, [&](int l) {
    call.counts[l] = scratch.wanted(l);
    return round_up(call.counts[l], call.align);
  });
  int dropped = 0;
  if (needed > routing.capacity) {
    cut_groups<Team>(call, scratch);
    dropped = team_sum<Team>(groups, [&](int l) { return scratch.wanted(l) - call.counts[l]; });
  }
  const auto padded = [&](int l) { return round_up(call.counts[l], call.align); };
  const int used = team_scan<Team, 1>(groups, padded, [&](int l, int start) {
    call.group_sizes[l] = padded(l);
    routing.gaps[2 * l] = start + call.counts[l];
    routing.gaps[2 * l + 1] = start + padded(l);
  });
  if (Team::thread() == 0) {
    routing.gaps[2 * groups] = used;
    routing.gaps[2 * groups + 1] = routing.capacity;
    *call.rows_needed = needed;
    *call.num_dropped = dropped;
  }
}

// A spreading step, after which every rank's area can be read in this node. False on a fault. Phase
// 1 ended before this began, so the signals cover what it wrote.
template <class Team>
JAX_EP_WORKER bool spread_plan(const Channel<Team>& channel, const PlanCall& call) {
  const Courier courier(channel);
  if (!call.fused) courier.post_hello();
  courier.for_each_gateway([&](int, int gateway, int lane) {
    const int64_t pieces = count_pieces(call.routing.tokens, call.routing.top_k);
    const int64_t bytes = sizeof(uint32_t) * call.routing.tokens * call.routing.top_k +
                          sizeof(uint16_t) * (call.experts + 1) * pieces;
    const auto area = [&](int of) {
      return channel.layout().plan(channel.own(), channel.parity(), of);
    };
    courier.post(kPlan, 0, gateway, area(lane), area(0), bytes);
  });
  // Within one node, the dispatch of a fused call has signalled already.
  const bool signalled = call.fused && !channel.spans_nodes();
  const Mails mails =
      mail_if(true, kPlan) | mail_if(call.fused, kTile) | mail_if(call.weighted, kWeights);
  return (signalled || courier.relay(0, mails)) && channel.wait(0);
}

// Phase 2. A fault gives the empty plan, with totals of -1.
template <class Team>
JAX_EP_WORKER void lay_out_rows(const Group& group, const PlanCall& call) {
  const Channel<Team> channel(group, 0, call.fingerprint);
  const bool ok = channel.enter(true) && spread_plan(channel, call);
  if (ok) channel.leave(call.fused ? 0 : 1);
  const PlanScratch scratch(group.layout, call);
  gather_counts(channel, call, scratch, ok);
  size_groups<Team>(call, scratch);
  if (!ok && Team::thread() == 0) *call.rows_needed = *call.num_dropped = *call.num_invalid = -1;
}

// Phase 3, for thread `thread` of `threads`. Phase 2 ended before this began, so its acquires cover
// the tickets.
JAX_EP_WORKER void assign_rows(const Group& group, const PlanCall& call, int thread, int threads) {
  if (thread == 0 && !call.fused) group.control->planning = 0;
  constexpr int kRun = 8;
  const Routing& routing = call.routing;
  const PlanScratch scratch(group.layout, call);
  const int parity = *scratch.parity, choices = routing.tokens * routing.top_k;
  const int groups = routing.local_experts, first_expert = group.control->topology.rank * groups;
  const int64_t size = int64_t{group.layout.ranks} * choices;

  const auto ticket_of = [&](int i) {
    if (parity == PlanScratch::kFailed) return kNoTicket;
    const Route& route = group.control->topology.routes[i / choices];
    return PlanArea(group.layout, call, route, parity).tickets[i % choices];
  };
  const auto row_of = [&](int i, uint32_t ticket) {
    const int l = static_cast<int>(ticket / kPiece) - first_expert;
    if (ticket == kNoTicket || l < 0 || l >= groups) return -1;
    const int32_t* totals = scratch.totals + l * scratch.per_expert;
    const int piece = i / choices * scratch.pieces + i % choices / kPiece;
    const int place = totals[piece] - totals[0] + static_cast<int>(ticket % kPiece);
    const int kept = call.counts[l], start = routing.gaps[2 * l] - kept;
    return place < kept ? start + place : -1;
  };
  // All loads of a run come before its stores, so that they are in flight together.
  for (int64_t first = thread; first < size; first += int64_t{kRun} * threads) {
    const auto index = [&](int j) {
      return static_cast<int>(lesser(first + j * threads, size - 1));
    };
    uint32_t tickets[kRun];
    int32_t rows[kRun];
    for (int j = 0; j < kRun; ++j) tickets[j] = ticket_of(index(j));
    for (int j = 0; j < kRun; ++j) rows[j] = row_of(index(j), tickets[j]);
    for (int j = 0; j < kRun; ++j) {
      if (first + j * threads < size) routing.row_of[index(j)] = rows[j];
    }
  }

  // A row's expert is the first whose group ends after it.
  for (int64_t row = thread; row < routing.capacity; row += threads) {
    int l = 0;
    for (int top = groups; l < top;) {
      const int middle = (l + top) / 2;
      if (routing.gaps[2 * middle + 1] > row) {
        top = middle;
      } else {
        l = middle + 1;
      }
    }
    call.row_expert[row] = l;
  }
}

}  // namespace jax_ep
