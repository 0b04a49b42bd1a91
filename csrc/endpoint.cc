#include "csrc/endpoint.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>

#include "csrc/fault_text.h"

namespace jax_ep {
namespace {

struct Address {
  uint64_t process;
  uint64_t probe;  // The buffer's first word.
  int64_t device;
  backend::Allocation buffer;
};

uint64_t random_word() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

uint64_t this_process() {
  static const uint64_t word = random_word();
  return word;
}

struct Registry {
  std::mutex mutex;
  std::map<std::pair<int64_t, int>, Endpoint*> endpoints;
};

// Never destroyed, since XLA's threads may outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

}  // namespace

Endpoint& Endpoint::obtain(int64_t key, int device, const Layout& layout) {
  const std::lock_guard lock(registry().mutex);
  auto& endpoints = registry().endpoints;
  if (!endpoints.count({key, device})) {
    endpoints.emplace(std::pair{key, device}, new Endpoint(device, layout));
  }
  return *endpoints.at({key, device});
}

Endpoint* Endpoint::find(int64_t key, int device) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().endpoints.find({key, device});
  return found == registry().endpoints.end() ? nullptr : found->second;
}

std::vector<Endpoint*> Endpoint::all() {
  const std::lock_guard lock(registry().mutex);
  std::vector<Endpoint*> endpoints;
  for (const auto& entry : registry().endpoints) endpoints.push_back(entry.second);
  return endpoints;
}

Endpoint::Endpoint(int device, const Layout& layout)
    : device_(device),
      group_{layout, reinterpret_cast<Control*>(backend::allocate(device, sizeof(Control)).data)} {}

std::string Endpoint::allocate(uintptr_t symmetric) {
  const std::unique_lock lock(mutex_);
  if (buffer_.data) throw std::runtime_error("the group has a buffer already");
  const int64_t bytes = group_.layout.total_bytes;
  owns_buffer_ = symmetric == 0;
  buffer_ = owns_buffer_ ? backend::allocate(device_, bytes)
                         : backend::Allocation{reinterpret_cast<std::byte*>(symmetric), bytes};
  if (!owns_buffer_) backend::zero(device_, buffer_.data, bytes);
  const Address address{this_process(), random_word(), device_, buffer_};
  backend::copy(device_, buffer_.data, &address.probe, sizeof(address.probe));
  return {reinterpret_cast<const char*>(&address), sizeof(address)};
}

std::byte* Endpoint::reach(const Membership& membership, int peer) try {
  const std::string& bytes = membership.addresses.at(peer);
  Address address;
  if (bytes.size() != sizeof(address)) throw std::runtime_error("it runs another build of jax-ep");
  std::memcpy(&address, bytes.data(), sizeof(address));
  if (address.buffer.bytes != buffer_.bytes) throw std::runtime_error("it has another size");

  std::byte* data = address.buffer.data;
  if (!owns_buffer_) {
    data = reinterpret_cast<std::byte*>(membership.symmetric.at(peer));
    if (!data) throw std::runtime_error("NVSHMEM has not mapped it");
  } else if (address.process == this_process()) {
    backend::allow_access(device_, static_cast<int>(address.device));
  } else {
    data = mapped_.emplace_back(backend::map(device_, address.buffer));
  }
  uint64_t probe = 0;
  backend::copy(device_, &probe, data, sizeof(probe));
  if (probe != address.probe) throw std::runtime_error("the mapping shows other memory");
  return data;
} catch (const std::runtime_error& error) {
  throw std::runtime_error("rank " + std::to_string(membership.rank) +
                           " cannot map the buffer of rank " + std::to_string(peer) + ": " +
                           error.what());
}

void Endpoint::connect(const Membership& membership) {
  const std::unique_lock lock(mutex_);
  const auto control = std::make_unique<Control>();
  Topology& topology = control->topology;
  topology.describe(membership.nodes, membership.rank);
  // Only the ranks of this node are mapped, so no call can reach another node's memory.
  for (int i = 0; i < topology.node_size; ++i) {
    topology.routes[topology.neighbours[i]].buffer = reach(membership, topology.neighbours[i]);
  }
  for (int peer = 0; peer < group_.layout.ranks; ++peer) {
    topology.routes[peer].buffer = topology.routes[topology.routes[peer].via].buffer;
    topology.processes[peer] = membership.processes.at(peer);
  }
  if (topology.nodes > 1) {
    network_ = backend::open_network(buffer_, topology, membership.queues,
                                     [&](int peer) { return reach(membership, peer); });
  }
  control->network = network_.get();
  control->open = 1;
  control->position = membership.position;
  control->timeout_ns = static_cast<uint64_t>(std::min(membership.timeout_seconds, 1e9) * 1e9);
  backend::copy(device_, group_.control, control.get(), sizeof(Control));
  connected_ = true;
}

void Endpoint::disconnect() {
  const std::unique_lock lock(mutex_);
  connected_ = false;
  backend::synchronize(device_);
  if (network_) network_->drain();
  network_.reset();
  const auto closed = std::make_unique<Control>();
  backend::copy(device_, group_.control, closed.get(), sizeof(Control));
  for (; !mapped_.empty(); mapped_.pop_back()) {
    backend::unmap(device_, mapped_.back(), buffer_.bytes);
  }
}

void Endpoint::release(bool free) {
  const std::unique_lock lock(mutex_);
  if (free && owns_buffer_ && buffer_.data) backend::release(device_, buffer_);
  buffer_ = {};
}

// Takes no lock, since a waiting call may hold one. The control block is never freed.
void Endpoint::stop() {
  const auto kind = static_cast<uint32_t>(FaultKind::kStopped);
  backend::copy(device_, &group_.control->fault.kind, &kind, sizeof(kind));
}

// Waits for all that is under way, and reads the control block.
std::unique_ptr<Control> Endpoint::settle() {
  backend::synchronize(device_);
  if (network_) network_->drain();
  auto control = std::make_unique<Control>();
  backend::copy(device_, control.get(), group_.control, sizeof(Control));
  return control;
}

std::string Endpoint::fault() {
  const std::unique_lock lock(mutex_);
  return fault_text(*settle());
}

std::pair<std::vector<int64_t>, std::vector<int64_t>> Endpoint::traffic() {
  const std::unique_lock lock(mutex_);
  const auto control = settle();
  std::vector<int64_t> sent;
  for (int i = 0; i < group_.layout.channels; ++i) sent.push_back(control->progress[i].bytes_sent);
  return {sent, network_ ? network_->carried() : std::vector<int64_t>{}};
}

int64_t Endpoint::bytes_shared() {
  const std::unique_lock lock(mutex_);
  int64_t bytes = 0;
  const auto control = settle();
  for (const Progress& progress : control->progress) bytes += progress.bytes_shared;
  return bytes;
}

}  // namespace jax_ep
