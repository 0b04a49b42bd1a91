#include <algorithm>

#include "csrc/backend.h"
#include "csrc/host/dispatch.h"
#include "csrc/host/team.h"
#include "csrc/planning.h"

namespace jax_ep::backend {
namespace {

void number_choices(const Group& group, const PlanCall& call) {
  begin_plan<host::Team>(group, call);
  if (!is_usable(*group.control)) return;
  const PlanArea area = own_plan_area(group, call);
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  std::fill_n(area.counts, (call.experts + 1) * pieces, 0);
  for (int i = 0; i < call.routing.tokens * call.routing.top_k; ++i) {
    const int row = count_row(call.ids[i], call.experts);
    const int place = row < 0 ? 0 : area.counts[row * pieces + i / kPiece]++;
    issue_ticket(call, area, i, row, place);
  }
}

void finish_plan(const Group& group, const PlanCall& call) {
  lay_out_rows<host::Team>(group, call);
  assign_rows(group, call, 0, 1);
}

}  // namespace

void plan(const Group& group, const PlanCall& call, Stream) {
  number_choices(group, call);
  finish_plan(group, call);
}

void plan_and_dispatch(const Group& group, const PlanCall& plan, const DispatchCall& dispatch,
                       Stream) {
  number_choices(group, plan);
  host::dispatch_part(group, dispatch, Part::kAhead);
  finish_plan(group, plan);
  host::dispatch_part(group, dispatch, Part::kRest);
}

}  // namespace jax_ep::backend
