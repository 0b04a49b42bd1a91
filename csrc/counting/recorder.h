// Records what one rank's blocks ask of the transport. backend.cc feeds it.
#pragma once

#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace jax_ep::counting {

// A message has its bytes, and the number of rows among them. An event is the messages that a block
// posts side by side, or with no value a wait for all that their receivers send back.
using Message = std::pair<int64_t, int>;
using Event = std::optional<std::vector<Message>>;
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

  // Begins an event, to which `put` adds the messages.
  void post() { launches_.back().back().emplace_back(std::vector<Message>()); }

  void put(const void* source, int64_t bytes) {
    if (++puts_ > kMaxPuts) {
      throw std::length_error("a call has over " + std::to_string(kMaxPuts) + " messages a rank");
    }
    const auto* begin = static_cast<const std::byte*>(source);
    const auto first = rows_.lower_bound(begin), last = rows_.lower_bound(begin + bytes);
    launches_.back().back().back()->emplace_back(bytes, std::distance(first, last));
    rows_.erase(first, last);
  }

  // The block waits on all its links together, so that is one event.
  void wait() {
    std::vector<Event>& events = launches_.back().back();
    if (events.empty() || events.back()) events.emplace_back();
  }

  std::vector<Launch> take() { return std::move(launches_); }

 private:
  // This bounds the time and the memory that a count takes.
  static constexpr int kMaxPuts = 1 << 20;
  static inline thread_local Recorder* current_ = nullptr;

  std::vector<Launch> launches_;
  std::set<const std::byte*> rows_;  // Those that have been written and not yet put.
  int puts_ = 0;
};

}  // namespace jax_ep::counting
