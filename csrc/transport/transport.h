// The interface of the network between nodes. Each folder beside this file implements it, and a
// native module is built with one of them. heap.h has the rest of the host's side.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "csrc/common/control.h"

namespace jax_ep {

// The device's side. Addresses are symmetric: they point into this rank's buffer, and `target` and
// `signal` stand for the same offsets in the buffer of the rank `to`.
//
// The protocol relies on one promise: once `test_signal` has seen the signal of a put, the data of
// that put can be read. Different puts may arrive in any order.
struct Transport {
  // False in a module that is built for one node. The compiler then drops the code for the network.
  JAX_EP_DEVICE static bool is_available();

  // Starts to copy `source` to `target`, and then to add `increase` to `signal`. The whole block
  // calls it, and the copy sees the earlier writes of all its threads. It returns false if it can
  // tell that the source is outside the buffer, where a NIC could not read it.
  JAX_EP_DEVICE static bool put_with_signal(Control& control, int channel, int to, void* target,
                                            const void* source, int64_t bytes, uint64_t* signal,
                                            uint64_t increase);

  // Whether the signal has reached `value`. One thread calls it, and it acts as an acquire.
  JAX_EP_DEVICE static bool test_signal(uint64_t* signal, uint64_t value);
};

// What the host keeps for one rank's puts, if the transport needs anything there.
class TransportState {
 public:
  // Makes the state of a rank that has peers in other nodes, or returns null if the transport needs
  // none. `map(rank)` maps the buffer of one of those peers.
  static std::unique_ptr<TransportState> open(std::byte* buffer, int64_t bytes, int ranks,
                                              const Topology& topology, int queues,
                                              const std::function<std::byte*(int)>& map);

  virtual ~TransportState() = default;
  // Returns once every put has arrived.
  virtual void drain() = 0;
  // The bytes that each queue pair has carried.
  virtual std::vector<int64_t> bytes_by_queue() = 0;
};

}  // namespace jax_ep
