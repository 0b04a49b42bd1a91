// Records what one rank's blocks ask of the transport. backend.cc feeds it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace jax_ep::counting {

// A put has its bytes, and the number of rows among them. An event with no value is a wait for a
// message.
using Event = std::optional<std::pair<int64_t, int>>;
// The events of each block of one kernel, in their order.
using Launch = std::vector<std::vector<Event>>;

class Recorder {
 public:
  // It records this thread's launches for as long as it lives.
  Recorder() { current_ = this; }
  Recorder(const Recorder&) = delete;
  ~Recorder() { current_ = nullptr; }
  static Recorder& current() { return *current_; }

  // Calls `run(block)` for one block after another.
  template <class Run>
  void launch(int blocks, Run run) {
    launches_.emplace_back();
    for (int block = 0; block < blocks; ++block) {
      launches_.back().emplace_back();
      run(block);
    }
  }

  // Notes that a row would have been written at that address.
  void write_row(const std::byte* row) { rows_.insert(row); }

  void put(const std::byte* source, int64_t bytes) {
    if (++puts_ > kMaxPuts) {
      throw std::length_error("a call has over " + std::to_string(kMaxPuts) + " messages a rank");
    }
    const auto first = rows_.lower_bound(source), last = rows_.lower_bound(source + bytes);
    add(std::pair<int64_t, int>(bytes, std::distance(first, last)));
    rows_.erase(first, last);
  }

  // A second look at a signal that has already been seen is no wait.
  void wait(const uint64_t* signal, uint64_t value) {
    if (value <= seen_[signal]) return;
    seen_[signal] = value;
    add(std::nullopt);
  }

  std::vector<Launch> take() { return std::move(launches_); }

 private:
  // This bounds the time and the memory that a count takes.
  static constexpr int kMaxPuts = 1 << 20;
  static inline thread_local Recorder* current_ = nullptr;

  void add(Event event) { launches_.back().back().push_back(event); }

  std::vector<Launch> launches_;
  std::set<const std::byte*> rows_;  // Those that have been written and not yet put.
  std::map<const uint64_t*, uint64_t> seen_;
  int puts_ = 0;
};

}  // namespace jax_ep::counting
