// An NVSHMEM transport that takes the place of IBRC, and hands its requests to the program in
// nic.cu. As with a real NIC, the data path makes no CUDA call in the rank's process, and the
// target's process takes no part.
//
// With MOCK_NODE_SIZE=k, NVSHMEM sees another host name for each k ranks, and so does not map them.
// On the rank in MOCK_REFUSES_MEMORY, the NIC registers no memory.
#include <spawn.h>
#include <sys/un.h>
#include <sys/utsname.h>

#include <chrono>
#include <mutex>
#include <string>
#include <thread>

#include "internal/host_transport/transport.h"
#include "shared.h"

namespace {

using Transport = nvshmem_transport;

int nic = -1;  // The socket to the NIC's process.
SendQueue* queue;
std::mutex posting;
std::atomic<uint64_t> fences[kMaxPes], posted[kMaxPes];
std::atomic<uint64_t> posted_adds, posted_bytes;

// Tests switch these on and off while the job runs; see `mock_break`.
std::atomic<bool> ignores_fences;
std::atomic<int> unreachable_pe = -1;

int post(Verb verb, int pe, void* remote, uint64_t local, uint64_t bytes) {
  if (pe == unreachable_pe) return 0;
  const std::lock_guard lock(posting);
  const uint64_t head = queue->head;
  while (head - queue->tail == kQueueDepth) continue;
  queue->requests[head % kQueueDepth] = {verb, pe, uint64_t(remote), local, bytes, fences[pe]};
  ++posted[pe];
  if (verb == kAdd) ++posted_adds;
  if (verb == kPut) posted_bytes += bytes;
  queue->head = head + 1;
  return 0;
}

int rma(Transport*, int pe, rma_verb_t verb, rma_memdesc_t* remote, rma_memdesc_t* local,
        rma_bytesdesc_t size, int) {
  const uint64_t bytes = size.nelems * size.elembytes;
  if (verb.desc != NVSHMEMI_OP_P) {
    const bool is_put = verb.desc == NVSHMEMI_OP_PUT;
    return post(is_put ? kPut : kGet, pe, remote->ptr, uint64_t(local->ptr), bytes);
  }
  uint64_t value = 0;
  REQUIRE(bytes <= sizeof value);
  memcpy(&value, local->ptr, bytes);
  return post(kSet, pe, remote->ptr, value, bytes);
}

// These are the atomics that IBRC supports without GDRCopy.
int amo(Transport*, int pe, void*, amo_verb_t verb, amo_memdesc_t* to, amo_bytesdesc_t size, int) {
  const bool adds = verb.desc == NVSHMEMI_AMO_SIGNAL_ADD || verb.desc == NVSHMEMI_AMO_ADD;
  const bool sets = verb.desc == NVSHMEMI_AMO_SIGNAL_SET || verb.desc == NVSHMEMI_AMO_SIGNAL;
  REQUIRE(sets || (adds && size.elembytes == 8));
  return post(adds ? kAdd : kSet, pe, to->remote_memdesc.ptr, to->val, size.elembytes);
}

// For these two, a `pe` that is out of range stands for all.
bool is_meant(int to, int pe) { return to == pe || pe < 0 || pe >= kMaxPes; }

int quiet(Transport*, int pe, int) {
  for (int to = 0; to < kMaxPes; ++to) {
    const uint64_t wanted = is_meant(to, pe) ? posted[to].load() : 0;
    while (queue->completed[to] < wanted) continue;
  }
  return 0;
}

int fence(Transport*, int pe, int, int) {
  for (int to = 0; to < kMaxPes; ++to) fences[to] += is_meant(to, pe) && !ignores_fences;
  return 0;
}

int put_signal(Transport* transport, int pe, rma_verb_t, std::vector<rma_memdesc_t>& remote,
               std::vector<rma_memdesc_t>& local, std::vector<rma_bytesdesc_t>& sizes,
               amo_verb_t signal_verb, amo_memdesc_t* signal, amo_bytesdesc_t signal_size, int qp) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    post(kPut, pe, remote[i].ptr, uint64_t(local[i].ptr), sizes[i].nelems * sizes[i].elembytes);
  }
  fence(transport, pe, qp, 0);
  return amo(transport, pe, nullptr, signal_verb, signal, signal_size, qp);
}

// NVSHMEM's proxy thread calls this in its loop. It naps between bursts of requests, or the
// threads of 8 ranks would take 8 cores from the tests.
int progress(Transport*) {
  using namespace std::chrono_literals;
  thread_local uint64_t seen = 0;
  thread_local std::chrono::steady_clock::time_point last_request;
  const auto now = std::chrono::steady_clock::now();
  if (const uint64_t head = queue ? queue->head.load() : 0; head != seen) {
    seen = head;
    last_request = now;
  }
  if (now - last_request > 2ms) std::this_thread::sleep_for(200us);
  return 0;
}

void register_with_nic(Registration registration, int fd) {
  char answer;
  REQUIRE(transfer(nic, registration, fd, true) && read(nic, &answer, 1) == 1);
  if (fd >= 0) close(fd);
}

// The NIC gets a session of its own, so that killing a rank's process group cannot catch it in the
// middle of a kernel. It exits once every PE has closed its socket.
void start_nic(int listener, int pes) {
  Dl_info self;
  dladdr(&nic, &self);
  std::string path = self.dli_fname, count = std::to_string(pes), fd = std::to_string(listener);
  path.replace(path.rfind('/') + 1, path.npos, "mock_nic");
  char* arguments[] = {path.data(), count.data(), fd.data(), nullptr};
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  REQUIRE(!posix_spawn(nullptr, path.c_str(), nullptr, &attributes, arguments, environ));
}

int connect_endpoints(Transport* transport) {
  REQUIRE(transport->n_pes <= kMaxPes);
  // A name that begins with a zero byte is in Linux's abstract namespace, and leaves no file.
  sockaddr_un mine{AF_UNIX}, all[kMaxPes];
  snprintf(mine.sun_path + 1, sizeof mine.sun_path - 1, "jax-ep-mock-nic-%d", getpid());
  if (transport->my_pe == 0) {
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    REQUIRE(!bind(listener, (sockaddr*)&mine, sizeof mine) && !listen(listener, kMaxPes));
    start_nic(listener, transport->n_pes);
    close(listener);
  }
  auto* bootstrap = transport->boot_handle;
  REQUIRE(!bootstrap->allgather(&mine, all, sizeof mine, bootstrap));
  nic = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  const int fd = memfd_create("mock-queue", MFD_CLOEXEC);
  REQUIRE(!connect(nic, (sockaddr*)all, sizeof mine) && !ftruncate(fd, sizeof(SendQueue)));
  queue = map_queue(fd);
  register_with_nic({transport->my_pe}, fd);
  REQUIRE(!bootstrap->barrier(bootstrap));
  return 0;
}

int get_mem_handle(nvshmem_mem_handle_t* handle, void* data, size_t, Transport* transport, bool) {
  if (is_rank_in("MOCK_REFUSES_MEMORY")) return 1;
  memset(handle, 1, sizeof *handle);
  CUdeviceptr base;
  size_t bytes;
  REQUIRE(!DRIVER(cuMemGetAddressRange)(&base, &bytes, CUdeviceptr(data)));
  Registration registration{transport->my_pe, base, bytes};
  int fd = -1;
  if (CUmemGenericAllocationHandle memory; !DRIVER(cuMemRetainAllocationHandle)(&memory, data)) {
    const auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    REQUIRE(!DRIVER(cuMemExportToShareableHandle)(&fd, memory, type, 0));
    DRIVER(cuMemRelease)(memory);
  } else {
    REQUIRE(!DRIVER(cuIpcGetMemHandle)(&registration.ipc, base));
  }
  register_with_nic(registration, fd);
  return 0;
}

}  // namespace

extern "C" int nvshmemt_init(Transport** result, nvshmemi_cuda_fn_table*, int version) {
  REQUIRE(version / 100 == NVSHMEM_TRANSPORT_INTERFACE_VERSION / 100);
  Transport* transport = *result = new Transport{};
  transport->api_version = NVSHMEM_TRANSPORT_INTERFACE_VERSION;
  transport->attr = NVSHMEM_TRANSPORT_ATTR_CONNECTED;
  transport->is_successfully_initialized = true;
  auto& ops = transport->host_ops;
  ops.can_reach_peer = [](int* access, auto...) {
    *access = NVSHMEM_TRANSPORT_CAP_CPU_WRITE | NVSHMEM_TRANSPORT_CAP_CPU_READ |
              NVSHMEM_TRANSPORT_CAP_CPU_ATOMICS;
    return 0;
  };
  ops.connect_endpoints = [](Transport* t, auto...) { return nic < 0 ? connect_endpoints(t) : 0; };
  ops.get_mem_handle = get_mem_handle;
  ops.rma = rma;
  ops.amo = amo;
  ops.put_signal = put_signal;
  ops.fence = fence;
  ops.quiet = quiet;
  ops.progress = progress;
  ops.finalize = [](Transport*) { return close(nic); };
  const auto nothing = [](auto...) { return 0; };
  ops.release_mem_handle = nothing;
  ops.show_info = nothing;
  ops.enforce_cst = nothing;
  return 0;
}

// From now on this PE ignores fences or not, and loses what it sends to `unreachable`, unless that
// is -1. Returns how many requests it has posted so far.
extern "C" uint64_t mock_break(int ignore_fences, int unreachable) {
  ignores_fences = ignore_fences;
  unreachable_pe = unreachable;
  return queue ? queue->head.load() : 0;
}

// These say what this PE has posted so far. Each message of jax-ep ends in one add, its signal.
extern "C" uint64_t mock_adds() { return posted_adds; }
extern "C" uint64_t mock_put_bytes() { return posted_bytes; }

// Only NVSHMEM gets the made-up name.
extern "C" int gethostname(char* name, size_t size) noexcept {
  const long node_size = setting("MOCK_NODE_SIZE");
  Dl_info caller;
  if (job_rank() >= 0 && node_size && dladdr(__builtin_return_address(0), &caller) &&
      strstr(caller.dli_fname, "libnvshmem_host")) {
    snprintf(name, size, "mock-node-%ld", job_rank() / node_size);
  } else {
    utsname real;
    uname(&real);
    snprintf(name, size, "%s", real.nodename);
  }
  return 0;
}
