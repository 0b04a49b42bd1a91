// What the host, the kernels and the virtual NICs share during one timed call.
#pragma once

#include "csrc/common/control.h"

namespace emulator {

using namespace jax_ep;

// Times are in nanoseconds.
struct Costs {
  int post;     // A post holds its warp for so long, and only then does the NIC get the message.
  int message;  // A message holds the NIC for at least so long.
  int latency;  // From leaving the NIC to being seen.
  float byte;
  int release, load;  // What NVLink adds to a signal to a neighbour, and to a load from one.
};

// The times of one real rank, on the device's clock.
struct alignas(128) Trace {
  uint64_t start = ~uint64_t{0}, first_post = ~uint64_t{0}, last_arrival = 0, end = 0;
  uint64_t sent = 0, received = 0;  // When its NIC is done with all that it has been given.
  uint64_t busy = 0;                // How long its NIC has been sending.
  uint64_t messages = 0, bytes = 0;
};

// The NICs copy a message in chunks, and add to its signal once those are done and it is due. An
// entry of either queue is complete once it has its ticket, which counts from 1.
struct alignas(32) Chunk {
  const std::byte* from;
  std::byte* to;
  uint32_t bytes, message;
  uint64_t ticket;
};

struct alignas(64) Message {
  uint64_t due, increase;
  uint64_t* signal;
  uint64_t ticket;
  uint32_t chunks_left;
};

struct Queues {
  static constexpr int kChunkBytes = 8 << 10;
  // Both hold much more than all ranks can have on their way.
  static constexpr int kChunks = 1 << 18, kMessages = 1 << 15;

  alignas(128) uint64_t chunks_given;
  alignas(128) uint64_t messages_given;
  alignas(128) uint32_t is_closed;
  Chunk chunks[kChunks];
  Message messages[kMessages];
};

// The ranks below `real` run. Rank r stands for every rank that is equal to it modulo `real`.
struct World {
  Costs costs;
  int real;
  int64_t buffer_bytes;  // The real ranks' buffers lie so far apart.
  Control* controls;
  Trace* traces;
  Queues* queues;  // If it is null, a post delivers its message at once.
};

}  // namespace emulator
