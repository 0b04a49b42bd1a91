// The state of one rank of one group that no peer sees.
#pragma once

#include "csrc/layout.h"

namespace jax_ep {

enum class FaultKind : uint32_t {
  kNone,
  kTimeout,    // `peer` did not arrive.
  kMismatch,   // `peer` is in the call `theirs`.
  kOverlap,    // Two calls of this rank ran at once.
  kWrongMesh,  // The program has this device at mesh position `theirs`, and init had not.
  kClosed,     // A call ran after the buffers were freed.
  kStrayPut,   // The source of a put to `peer` lay outside the buffer.
  kStopped,    // The job is ending, and asked the calls not to wait.
};

// The first thing that went wrong. Once it is set, every call fails without waiting.
struct Fault {
  uint32_t kind;
  int32_t peer;
  uint64_t call;  // A fingerprint.
  uint64_t theirs;
};

// Kept beside the data, and not on the host, so that a replayed CUDA graph advances it.
struct alignas(64) Progress {
  uint64_t steps;
  uint64_t bytes_sent;    // To other nodes.
  uint64_t bytes_shared;  // Of tokens and sums, read from or written to this node's other ranks.
  uint32_t calls;         // Only its parity matters.
  uint32_t busy;
};

// A captured CUDA graph keeps its kernels' arguments for good. So kernels get the address of this
// block, which is never freed, and read from it the addresses that `finalize` and `init` change.
struct Control {
  Fault fault;
  uint32_t open;
  uint32_t planning;  // A plan takes several launches, and no other call may come between them.
  int32_t position;   // Of the device in the flattened mesh.
  uint64_t timeout_ns;
  void* network;  // The host backend's.
  Progress progress[kMaxChannels];
  Topology topology;
};

// All that a call needs to know of its group.
struct Group {
  Layout layout;
  Control* control;
};

}  // namespace jax_ep
