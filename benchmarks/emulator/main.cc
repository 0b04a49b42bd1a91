// Times the library's kernels in the layout of a large job, on one GPU. docs/emulator.md explains
// it.
//
// Each argument is one case, such as "ranks=64,tokens=4096". With none, it runs those of that page.
#include <cstdio>
#include <map>
#include <sstream>
#include <stdexcept>

#include "benchmarks/emulator/device.h"
#include "benchmarks/emulator/job.h"

namespace emulator {
namespace {

// These are assumptions about the hardware. They must never change to suit a result.
const std::map<std::string, Costs> kCosts = {
    {"likely", {3000, 100, 5000, 1 / 47.0f, 1500, 1000}},
    {"slow", {8000, 200, 7000, 1 / 45.0f, 0, 0}},
    {"free", {}},
};
// With these costs no kernel stands for the NICs, so a tool that runs one kernel at a time can
// watch.
constexpr const char* kNoNics = "none";

const std::map<std::string, int Case::*> kNumbers = {
    {"ranks", &Case::ranks},         {"tokens", &Case::tokens}, {"node", &Case::node_size},
    {"real", &Case::real},           {"sms", &Case::sms},       {"hidden", &Case::hidden},
    {"experts", &Case::experts},     {"top_k", &Case::top_k},   {"repeats", &Case::repeats},
    {"nic_parts", &Case::nic_parts},
};

std::vector<std::string> usual_cases() {
  std::vector<std::string> cases;
  for (const std::string costs : {"", ",costs=slow"}) {
    for (const std::string tokens : {"1", "128", "4096"}) {
      for (const std::string ranks : {"16", "32", "64", "128", "256"}) {
        cases.push_back("tokens=" + tokens + ",ranks=" + ranks + costs);
      }
    }
    for (const std::string rest : {"64,routing=four-nodes", "256,routing=four-nodes",
                                   "256,routing=hot,real=8,hidden=3584,nic_parts=2"}) {
      cases.push_back("tokens=4096,ranks=" + rest + costs);
    }
  }
  for (const std::string ranks : {"16", "64", "256", "256,routing=four-nodes"}) {
    cases.push_back("tokens=4096,sms=12,ranks=" + ranks);
  }
  for (const std::string tokens : {"128", "4096"}) {
    for (const std::string rest :
         {"ranks=16,sms=64", "ranks=64,node=4", "ranks=64,hidden=2048,experts=128",
          "ranks=64,hidden=2880,experts=128,top_k=4"}) {
      cases.push_back("tokens=" + tokens + "," + rest);
    }
    // Each of these pairs is one job, first with one real rank and then with more.
    for (const std::string real : {"1", "8"}) {
      cases.push_back("tokens=" + tokens + ",ranks=256,sms=15,real=" + real);
    }
    for (const std::string real : {"1", "16"}) {
      cases.push_back("tokens=" + tokens + ",ranks=16,node=4,hidden=2048,sms=7,real=" + real);
    }
  }
  return cases;
}

void require(bool holds, const std::string& what) {
  if (!holds) throw std::invalid_argument(what);
}

Case parse(const std::string& text) {
  Case c;
  std::istringstream items(text);
  for (std::string name, value;
       std::getline(items, name, '=') && std::getline(items, value, ',');) {
    if (name == "routing" || name == "costs") {
      (name == "routing" ? c.routing : c.costs) = value;
      continue;
    }
    require(kNumbers.count(name), "there is no setting " + name + "; see docs/emulator.md");
    require((c.*kNumbers.at(name) = std::atoi(value.c_str())) > 0, name + " must be positive");
  }
  require(text.find('=') != text.npos, "a case is a list such as ranks=64,tokens=4096");
  require(c.routing == "uniform" || c.routing == "four-nodes" || c.routing == "hot",
          "routing must be uniform, four-nodes or hot");
  require(kCosts.count(c.costs) || c.costs == kNoNics, "costs must be likely, slow, free or none");
  require(c.ranks <= kMaxRanks && c.ranks % c.node_size == 0 && c.nodes() > 1,
          "ranks must make two or more whole nodes, and be at most 1024");
  require(c.experts % c.ranks == 0 && c.experts <= kMaxExperts,
          "experts must be a multiple of ranks, and at most 8192");
  require(c.top_k <= std::min(16, c.experts / c.nodes() * std::min(c.nodes(), 4)),
          "top_k must be at most 16, and at most the experts of four nodes");
  require(c.hidden % 2 == 0, "hidden must be even");
  require(c.real == 1 || c.real == c.node_size || c.real == c.ranks,
          "real must be 1, the ranks of a node, or all ranks");
  require(c.routing != "hot" || c.real > 1, "hot routing needs a whole node of real ranks");
  require(device::most_blocks(c.real) > 0, "this GPU has no room for so many real ranks");
  return c;
}

void print(const std::string& name, const Report& report) {
  std::printf("%s: %d SMs, buffer %.0f MB, plan %.2f MB; all results are right\n", name.c_str(),
              report.sms, report.buffer_bytes / 1e6, report.plan_bytes / 1e6);
  for (const Timing& t : report.timings) {
    std::printf("  %-15s %9.1f %7.1f %7.1f %9.1f %9ld %11ld\n", t.call.c_str(), t.all, t.head,
                t.tail, t.wire, t.messages, t.bytes);
  }
}

}  // namespace
}  // namespace emulator

int main(int count, char** words) {
  using namespace emulator;
  const std::vector<std::string> given(words + 1, words + count);
  std::printf("Emulated on %s. Times are in microseconds.\n", device::open().c_str());
  std::printf("  %-15s %9s %7s %7s %9s %9s %11s\n", "call", "time", "head", "tail", "wire",
              "messages", "bytes");
  int status = 0;
  for (const std::string& name : given.empty() ? usual_cases() : given) {
    try {
      const Case c = parse(name);
      print(name, run_case(c, c.costs == kNoNics ? nullptr : &kCosts.at(c.costs)));
    } catch (const std::exception& error) {
      std::printf("%s: FAILED: %s\n", name.c_str(), error.what());
      status = 1;
    }
    std::fflush(stdout);
  }
  return status;
}
