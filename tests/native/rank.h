// One rank of the driver's job, which does what jax_ep's Python does for a real one.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "csrc/runtime/endpoint.h"
#include "tests/native/device.h"

namespace driver {

using namespace jax_ep;

constexpr int kMaxTestRanks = 8;
constexpr int kNobody = -1;

struct Options {
  int ranks = 3, ranks_per_node = kMaxTestRanks;
  bool forks = false;
  double timeout_seconds = 5;  // Of a call.
  int limit_seconds = 60;      // Of the whole program.
  std::string flaw;            // Of the last rank's, for a sanitizer to find.
};

// All that the ranks share. It is mapped before they fork.
struct SharedState {
  std::atomic<int> arrivals, has_failed;
  struct {
    size_t size;
    char bytes[256];
  } values[kMaxTestRanks];
};

// What `init` would be given. Each of these has an endpoint of its own, by its `number`.
struct Limits {
  int number, row_bytes;
  int channels = 2, tokens = 600, top_k = 40;
};

// Throws unless `holds`.
void expect(bool holds, const std::string& what);

class Rank {
 public:
  Rank(const Options& options, SharedState& shared, int index)
      : options(options), index(index), shared_(shared) {}

  // Takes the endpoint whose buffers are made for those limits, and connects it.
  void open(const Limits& limits, bool recovers = false);
  // Both are for all ranks, and begin an epoch without the rank `absent`. `next_epoch` leaves it to
  // the caller to connect or resume.
  void connect(int absent = kNobody, double timeout_seconds = 0);
  EpochConfig next_epoch(int absent, double timeout_seconds = 0);
  void close();

  // Runs an operation to its end.
  void call(const std::function<void(const Comm&, backend::Stream)>& operation);

  void meet();
  std::vector<std::string> gather(const std::string& value);

  Endpoint& endpoint() const { return *endpoint_; }
  const Layout& layout() const { return endpoint_->layout(); }
  int last() const { return options.ranks - 1; }
  bool has_flaw(const char* flaw) const { return index == last() && options.flaw == flaw; }

  const Options& options;
  const int index;
  int absent = kNobody;  // The rank that is excluded.
  bool is_idle = false;  // Its calls do nothing.
  // Allocating and freeing may wait for the whole GPU, so no kernel may be waiting for a rank that
  // does either. On the host, a meeting would hide races between one call and the next.
  bool meets_before_calls = device::kIsGpu;

 private:
  std::vector<int> nodes(int absent) const;

  SharedState& shared_;
  Endpoint* endpoint_ = nullptr;
  int meetings_ = 0, epochs_ = 0;
};

}  // namespace driver
