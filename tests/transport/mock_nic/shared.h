// What the transport plug-in and the mock NIC have in common.
#pragma once

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tests/native/driver.h"

#define REQUIRE(ok) \
  ((ok) ? void() : (fprintf(stderr, "mock: %s:%d: not %s\n", __FILE__, __LINE__, #ok), _exit(70)))

constexpr int kMaxPes = 16, kQueueDepth = 4096;

enum Verb : int { kPut, kGet, kSet, kAdd };

struct Request {
  Verb verb;
  int pe;
  uint64_t remote, local, bytes;  // For kSet and kAdd, `local` is the operand.
  uint64_t fences;                // How many fences to `pe` came before this request.
};

// One PE's send queue, in memory that it shares with the NIC.
struct SendQueue {
  alignas(64) std::atomic<uint64_t> head;
  alignas(64) std::atomic<uint64_t> tail, completed[kMaxPes];
  Request requests[kQueueDepth];
};

// A PE's first registration hands over its send queue, and each later one a region of its heap.
struct Registration {
  int pe;
  uint64_t base, bytes;
  CUipcMemHandle ipc;  // This is used if no file descriptor comes with the registration.
};

// Sends or receives a registration, and a descriptor unless that is -1. Returns false once the
// other end has closed the socket.
inline bool transfer(int socket, Registration& registration, int& fd, bool is_sending) {
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  iovec body{&registration, sizeof registration};
  msghdr message{nullptr, 0, &body, 1, control, is_sending && fd < 0 ? 0 : sizeof control, 0};
  auto* rights = reinterpret_cast<cmsghdr*>(control);
  if (is_sending) {
    *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    return sendmsg(socket, &message, MSG_NOSIGNAL) > 0;
  }
  if (recvmsg(socket, &message, 0) <= 0) return false;
  fd = -1;
  if (message.msg_controllen) memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return true;
}

inline SendQueue* map_queue(int fd) {
  void* data = mmap(nullptr, sizeof(SendQueue), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  REQUIRE(data != MAP_FAILED);
  return static_cast<SendQueue*>(data);
}

inline long setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }

// This process's rank in the job, or -1. The launcher's NCCL_HOSTID ends with it.
inline long job_rank() {
  const char* id = getenv("NCCL_HOSTID");
  return id ? atol(id + strcspn(id, "0123456789")) : -1;
}
inline bool is_rank_in(const char* name) { return getenv(name) && setting(name) == job_rank(); }
