// One rank of one group: it owns the rank's buffer and the mappings of its peers' buffers.
#pragma once

#include <atomic>
#include <shared_mutex>
#include <string>
#include <vector>

#include "csrc/backend.h"

namespace jax_ep {

// A rank's place in its group. The lists go by rank.
struct Membership {
  int rank, position;
  std::vector<std::string> addresses;
  std::vector<int> nodes, processes;
  std::vector<uintptr_t> symmetric;  // Where NVSHMEM has mapped each buffer, if they are its.
  int queues;
  double timeout_seconds;
};

// The life of an endpoint is `allocate`, `connect`, calls, `disconnect`, `release`, and may repeat.
// The object itself is never destroyed: see `Control`.
class Endpoint {
 public:
  // `key` names a mesh, its axes and a layout. `find` gives null for one that was never obtained.
  static Endpoint& obtain(int64_t key, int device, const Layout& layout);
  static Endpoint* find(int64_t key, int device);
  static std::vector<Endpoint*> all();

  const Layout& layout() const { return group_.layout; }

  // Takes a buffer, and returns the address that the group's ranks give to `connect`. `symmetric`,
  // if not 0, is memory of NVSHMEM's heap to use, which stays the caller's to free.
  std::string allocate(uintptr_t symmetric);
  // Maps and probes the buffers of the rank's node.
  void connect(const Membership& membership);
  // Waits for the calls under way and unmaps the peers.
  void disconnect();
  // Gives up the buffer. It may be freed only once the peers have disconnected.
  void release(bool free);

  // Waits for the calls under way, and says what has gone wrong, if anything.
  std::string fault();

  // The bytes sent to other nodes since `connect`: as each channel counted them, and as each of the
  // network's queues did, if it keeps count.
  std::pair<std::vector<int64_t>, std::vector<int64_t>> traffic();

  // The bytes of tokens and sums that it has read from or written to its node's other ranks.
  int64_t bytes_shared();

  // Makes the calls under way, and all later ones, fail without waiting. Any thread may call it.
  void stop();

  // Calls `use(group)`, and keeps the endpoint connected until it returns. False if it is not.
  template <class Use>
  bool while_connected(Use use) {
    const std::shared_lock lock(mutex_);
    ++uses_;
    if (connected_) use(group_);
    return connected_;
  }

  // How often `while_connected` was called. The replay of a CUDA graph does not call it.
  int64_t uses() const { return uses_; }

 private:
  Endpoint(int device, const Layout& layout);
  std::byte* reach(const Membership& membership, int peer);
  std::unique_ptr<Control> settle();

  const int device_;
  Group group_;
  backend::Allocation buffer_;
  bool owns_buffer_ = false;
  std::vector<std::byte*> mapped_;
  std::unique_ptr<backend::Network> network_;
  bool connected_ = false;
  std::atomic<int64_t> uses_ = 0;
  std::shared_mutex mutex_;
};

}  // namespace jax_ep
