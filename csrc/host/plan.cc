#include "csrc/backend.h"
#include "csrc/gate.h"
#include "csrc/host/team.h"
#include "csrc/planning.h"
#include "csrc/small_plan.h"

namespace jax_ep::backend {

void gate(const Group& group, const GateCall& call, Stream) {
  Gate<host::Team>(group, call).pass();
}

void small_plan(const Group& group, const PlanCall& call, Stream) {
  for (int channel = 0; channel < call.channels; ++channel) {
    run_small_plan<host::Team>(group, channel, call);
  }
}

void number_choices(const Group& group, const PlanCall& call, Stream) {
  jax_ep::number_choices<host::Team>(group, call, 0, 1);
}

void finish_plan(const Group& group, const PlanCall& call, Stream) {
  lay_out_rows<host::Team>(group, call);
  assign_rows(group, call, 0, 1);
}

}  // namespace jax_ep::backend
