// Runs the calls of one case, and checks every result of each.
#pragma once

#include "benchmarks/emulator/routing.h"
#include "benchmarks/emulator/world.h"

namespace emulator {

// Times are in microseconds. The last three are those of the busiest NIC.
struct Timing {
  std::string call;
  double all;
  double head, tail;  // Until the first post, and after the last arrival.
  double wire;
  int64_t messages, bytes;
};

struct Report {
  int sms;
  int64_t buffer_bytes, plan_bytes;
  std::vector<Timing> timings;  // Each is the median of the repeats.
};

// With no `costs`, messages are delivered at once. It throws if a call fails or a value is wrong.
Report run_case(const Case& c, const Costs* costs);

}  // namespace emulator
