#include <algorithm>

#include "csrc/backend.h"
#include "csrc/host/team.h"
#include "csrc/planning.h"
#include "csrc/small_plan.h"

namespace jax_ep::backend {

void small_plan(const Group& group, const PlanCall& call, Stream) {
  for (int channel = 0; channel < call.channels; ++channel) {
    run_small_plan<host::Team>(group, channel, call);
  }
}

void number_choices(const Group& group, const PlanCall& call, Stream) {
  begin_plan<host::Team>(group, call);
  if (!is_usable(*group.control)) return;
  const PlanArea area = own_plan_area(group, call);
  const int pieces = count_pieces(call.routing.tokens, call.routing.top_k);
  std::fill_n(area.counts, (call.experts + 1) * pieces, 0);
  for (int i = 0; i < call.routing.tokens * call.routing.top_k; ++i) {
    const int row = count_row(call.ids[i], call.experts);
    const int place = row < 0 ? 0 : area.counts[row * pieces + i / kPiece]++;
    area.tickets[i] = issue_ticket(call, i, row, place);
  }
}

void finish_plan(const Group& group, const PlanCall& call, Stream) {
  lay_out_rows<host::Team>(group, call);
  assign_rows(group, call, 0, 1);
}

}  // namespace jax_ep::backend
