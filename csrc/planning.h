// The three phases of planning. Each ends before the next begins.
//
// 1. Number: a rank publishes, piece by piece, its choices' routes and its counts for each expert.
//    The backends supply this phase.
// 2. Lay out: one team meets the peers, reads their counts for its experts and sizes the groups.
// 3. Assign: every route to one of this rank's experts becomes a row.
#pragma once

#include "csrc/calls.h"
#include "csrc/channel.h"

namespace jax_ep {

// A route is expert * kPiece + the choice's place among those for that expert in its piece.
constexpr uint32_t kNoRoute = ~0u;

// The row of `Layout::counts` that an id falls in: its expert, E if it is invalid, or -1 for none.
JAX_EP_WORKER int count_row(int32_t id, int experts) {
  return id >= -1 && id < experts ? id : experts;
}

JAX_EP_WORKER uint32_t make_route(int row, int place, int experts) {
  return row < 0 || row == experts ? kNoRoute : row * kPiece + place;
}

// One team runs this as part of phase 1, before anything of the call is signalled.
template <class Team>
JAX_EP_WORKER void begin_plan(const Group& group, const PlanCall& call) {
  Control& control = *group.control;
  Channel<Team> channel(group, 0, call.fingerprint);
  if (!channel.enter(true)) return;
  if (*call.position != control.position) {
    // The peers may be in their right places, and need not wait for the deadline to learn of it.
    Channel<Team>(group, 0, kWrongMeshFingerprint).signal(0);
    if (Team::thread() == 0) channel.fail(FaultKind::kWrongMesh, -1, *call.position);
  }
  if (Team::thread() == 0 && Team::swap_if(&control.planning, 0, 1) != 0) {
    channel.fail(FaultKind::kOverlap);
  }
  channel.leave(0);
}

// Where phase 1 writes. Both are null if the buffers are not to be touched.
struct PlanArea {
  uint32_t* routes = nullptr;
  uint16_t* counts = nullptr;

  JAX_EP_WORKER explicit PlanArea(const Group& group) {
    const Control& control = *group.control;
    if (!control.open || control.fault.kind != 0) return;
    // Planning is a call on channel 0, and alternates between two copies as its weights do.
    const int parity = static_cast<int>(control.progress[0].calls % 2);
    routes = group.layout.routes(control.buffers[control.rank], parity);
    counts = group.layout.counts(control.buffers[control.rank], parity);
  }
};

// What phase 2 leaves for phase 3.
struct PlanScratch {
  static constexpr int32_t kFailed = -1;

  int32_t* parity;  // Of the copy that holds the routes, or kFailed.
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

// The sum over i < size of term(i), for every thread.
template <class Team, class Term>
JAX_EP_WORKER int team_sum(int size, Term term) {
  int mine = 0, total = 0;
  for (int i = Team::thread(); i < size; i += Team::size()) mine += term(i);
  Team::exclusive_sum(mine, total);
  return total;
}

// Calls `use(i, the sum of the terms before i)` for i < size, and returns the sum of all. A thread
// takes kRun terms at a time, so that their loads are in flight together.
template <class Team, int kRun, class Term, class Use>
JAX_EP_WORKER int team_scan(int size, Term term, Use use) {
  int carry = 0;
  for (int start = 0; start < size; start += kRun * Team::size()) {
    const int first = start + kRun * Team::thread();
    int terms[kRun], mine = 0, total = 0;
    for (int j = 0; j < kRun; ++j) terms[j] = first + j < size ? term(first + j) : 0;
    for (int j = 0; j < kRun; ++j) mine += terms[j];
    int before = carry + Team::exclusive_sum(mine, total);
    for (int j = 0; j < kRun; ++j) {
      if (first + j < size) use(first + j, before);
      before += terms[j];
    }
    carry += total;
  }
  return carry;
}

// Totals the peers' counts for this rank's experts. After a fault there are none.
template <class Team>
JAX_EP_WORKER void gather_counts(const Channel<Team>& channel, const PlanCall& call,
                                 const PlanScratch& scratch, bool ok) {
  const auto count = [&](int source, int row, int piece) -> int {
    const uint16_t* counts = channel.layout().counts(channel.buffer(source), channel.parity());
    return counts[row * scratch.pieces + piece];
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

// Phase 2. A fault gives the empty plan, with totals of -1.
template <class Team>
JAX_EP_WORKER void lay_out_rows(const Group& group, const PlanCall& call) {
  Channel<Team> channel(group, 0, call.fingerprint);
  // Phase 1 ended before this began, so the signal's release covers what it wrote.
  const bool ok = channel.enter(true) && (call.fused ? channel.wait(0) : channel.meet(0));
  if (ok) channel.leave(call.fused ? 0 : 1);
  const PlanScratch scratch(group.layout, call);
  gather_counts(channel, call, scratch, ok);
  size_groups<Team>(call, scratch);
  if (!ok && Team::thread() == 0) *call.rows_needed = *call.num_dropped = *call.num_invalid = -1;
}

// Phase 3, for thread `thread` of `threads`. Phase 2 ended before this began, so its acquires cover
// the routes.
JAX_EP_WORKER void assign_rows(const Group& group, const PlanCall& call, int thread, int threads) {
  if (thread == 0 && !call.fused) group.control->planning = 0;
  constexpr int kRun = 8;
  const Routing& routing = call.routing;
  const PlanScratch scratch(group.layout, call);
  const int parity = *scratch.parity, choices = routing.tokens * routing.top_k;
  const int groups = routing.local_experts, first_expert = group.control->rank * groups;
  const int64_t size = int64_t{group.layout.ranks} * choices;

  const auto route_of = [&](int i) {
    if (parity == PlanScratch::kFailed) return kNoRoute;
    return group.layout.routes(group.control->buffers[i / choices], parity)[i % choices];
  };
  const auto row_of = [&](int i, uint32_t route) {
    const int l = static_cast<int>(route / kPiece) - first_expert;
    if (route == kNoRoute || l < 0 || l >= groups) return -1;
    const int32_t* totals = scratch.totals + l * scratch.per_expert;
    const int piece = i / choices * scratch.pieces + i % choices / kPiece;
    const int place = totals[piece] - totals[0] + static_cast<int>(route % kPiece);
    const int kept = call.counts[l], start = routing.gaps[2 * l] - kept;
    return place < kept ? start + place : -1;
  };
  // All loads of a run come before its stores, so that they are in flight together.
  for (int64_t first = thread; first < size; first += int64_t{kRun} * threads) {
    const auto index = [&](int j) {
      return static_cast<int>(lesser(first + j * threads, size - 1));
    };
    uint32_t routes[kRun];
    int32_t rows[kRun];
    for (int j = 0; j < kRun; ++j) routes[j] = route_of(index(j));
    for (int j = 0; j < kRun; ++j) rows[j] = row_of(index(j), routes[j]);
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
