#include "tests/native/rank.h"

#include <unistd.h>

#include <stdexcept>

namespace driver {

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("expected " + what);
}

std::vector<int> Rank::nodes(int absent) const {
  std::vector<int> nodes;
  for (int rank = 0; rank < options.ranks; ++rank) {
    nodes.push_back(rank == absent ? -1 : rank / options.ranks_per_node);
  }
  return nodes;
}

void Rank::open(const Limits& limits, bool recovers) {
  backend::describe(0);
  const Layout layout = Layout::make(options.ranks, limits.channels, limits.tokens, limits.top_k,
                                     limits.row_bytes, Extent::of({nodes(kNobody)}), recovers);
  endpoint_ = &Endpoint::obtain((2 * limits.number + recovers) * kMaxTestRanks + index, 0, layout);
  connect();
}

EpochConfig Rank::next_epoch(int absent, double timeout_seconds) {
  this->absent = absent;
  is_idle = index == absent;
  ++epochs_;
  return {index,
          index,
          gather(endpoint_->prepare(epochs_ % 2, 0, false)),
          nodes(absent),
          std::vector<int>(options.ranks),
          std::vector<uintptr_t>(options.ranks),
          1,
          timeout_seconds ? timeout_seconds : options.timeout_seconds,
          uint64_t{1001} * epochs_};
}

void Rank::connect(int absent, double timeout_seconds) {
  const EpochConfig config = next_epoch(absent, timeout_seconds);
  if (!is_idle) endpoint_->connect(config);
  meet();
}

void Rank::close() {
  meet();
  endpoint_->disconnect();
  meet();
  endpoint_->release(true);
}

void Rank::call(const std::function<void(const Comm&, backend::Stream)>& operation) {
  if (meets_before_calls) meet();
  if (is_idle) return;
  const auto launch = [&](const Comm& comm) { operation(comm, device::stream()); };
  backend::kIsAsynchronous ? endpoint_->launch_together(launch)
                           : endpoint_->while_connected(launch);
  device::finish();
}

void Rank::meet() {
  ++shared_.arrivals;
  for (++meetings_; shared_.arrivals < meetings_ * options.ranks; usleep(100)) {
    expect(!shared_.has_failed, "the other ranks to go on");
  }
}

std::vector<std::string> Rank::gather(const std::string& value) {
  auto& own = shared_.values[index];
  own.size = value.copy(own.bytes, sizeof(own.bytes));
  meet();
  std::vector<std::string> values;
  for (int rank = 0; rank < options.ranks; ++rank) {
    values.emplace_back(shared_.values[rank].bytes, shared_.values[rank].size);
  }
  meet();
  return values;
}

}  // namespace driver
