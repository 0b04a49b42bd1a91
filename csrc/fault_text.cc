#include "csrc/fault_text.h"

#include <cstdio>

#include "csrc/calls.h"

namespace jax_ep {
namespace {

std::string call_text(uint64_t fingerprint) {
  const std::string tokens = " of " + std::to_string(tokens_of(fingerprint)) + " tokens";
  switch (operation_of(fingerprint)) {
    case Operation::kPlan:
      return "plan" + tokens;
    case Operation::kDispatch:
      return "dispatch" + tokens;
    case Operation::kCombine:
      return "combine" + tokens;
    case Operation::kPlanAndDispatch:
      return "plan_and_dispatch" + tokens;
  }
  return "an unknown call";
}

std::string seconds_text(uint64_t nanoseconds) {
  char text[32];
  std::snprintf(text, sizeof(text), "%g s", nanoseconds * 1e-9);
  return text;
}

}  // namespace

std::string fault_text(const Control& control) {
  const Fault& fault = control.fault;
  const std::string self = "rank " + std::to_string(control.topology.rank);
  const std::string peer = "rank " + std::to_string(fault.peer);
  const std::string call = call_text(fault.call);
  switch (FaultKind{fault.kind}) {
    case FaultKind::kNone:
      break;
    case FaultKind::kTimeout:
      return self + " waited " + seconds_text(control.timeout_ns) + " for " + peer + " in " + call +
             "; see whether that rank" +
             (control.topology.nodes > 1 ? ", or one that it forwards for," : "") +
             " has failed or skipped the call, or raise init's timeout";
    case FaultKind::kMismatch: {
      if (fault.theirs == kWrongMeshFingerprint) {
        return "shard_map has " + peer +
               " in another place than init() had; give both the same mesh";
      }
      const std::string theirs = call_text(fault.theirs);
      return self + " is in " + call + " but " + peer + " is in " + theirs +
             (theirs == call ? " with another width, dtype, capacity or option" : "") +
             "; every rank must make the same calls in the same order";
    }
    case FaultKind::kOverlap:
      return self + " began " + call +
             " while another call of its group was running; make a group's calls from one thread";
    case FaultKind::kWrongMesh:
      return "init() had the device of " + self + " at position " +
             std::to_string(control.position) + " of the mesh but shard_map has it at " +
             std::to_string(fault.theirs) + "; give both the same mesh";
    case FaultKind::kStrayPut:
      return self + " tried to send " + peer + " memory that is not in the symmetric buffer";
    case FaultKind::kStopped:
      return self + " was stopped, because the job is ending";
    case FaultKind::kClosed:
      return "in " + call + ": " + kClosedText;
  }
  return "";
}

}  // namespace jax_ep
