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

std::string Endpoint::allocate() {
  const std::unique_lock lock(mutex_);
  if (buffer_.data) throw std::runtime_error("the group has a buffer already");
  buffer_ = backend::allocate(device_, group_.layout.total_bytes);
  const Address address{this_process(), random_word(), device_, buffer_};
  backend::copy(device_, buffer_.data, &address.probe, sizeof(address.probe));
  return {reinterpret_cast<const char*>(&address), sizeof(address)};
}

std::byte* Endpoint::reach(const std::string& bytes) {
  Address address;
  if (bytes.size() != sizeof(address)) throw std::runtime_error("it runs another build of jax-ep");
  std::memcpy(&address, bytes.data(), sizeof(address));
  if (address.buffer.bytes != buffer_.bytes) throw std::runtime_error("it has another size");

  std::byte* data = address.buffer.data;
  if (address.process == this_process()) {
    backend::allow_access(device_, static_cast<int>(address.device));
  } else {
    data = mapped_.emplace_back(backend::map(device_, address.buffer));
  }
  uint64_t probe = 0;
  backend::copy(device_, &probe, data, sizeof(probe));
  if (probe != address.probe) throw std::runtime_error("the mapping shows other memory");
  return data;
}

void Endpoint::connect(const std::vector<std::string>& addresses, int rank, int position,
                       double timeout_seconds) {
  const std::unique_lock lock(mutex_);
  const auto control = std::make_unique<Control>();
  for (int peer = 0; peer < group_.layout.ranks; ++peer) {
    try {
      control->buffers[peer] = reach(addresses.at(peer));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("rank " + std::to_string(rank) + " cannot map the buffer of rank " +
                               std::to_string(peer) + ": " + error.what());
    }
  }
  control->open = 1;
  control->rank = rank;
  control->position = position;
  control->timeout_ns = static_cast<uint64_t>(std::min(timeout_seconds, 1e9) * 1e9);
  backend::copy(device_, group_.control, control.get(), sizeof(Control));
  connected_ = true;
}

void Endpoint::disconnect() {
  const std::unique_lock lock(mutex_);
  connected_ = false;
  backend::synchronize(device_);
  const auto closed = std::make_unique<Control>();
  backend::copy(device_, group_.control, closed.get(), sizeof(Control));
  for (; !mapped_.empty(); mapped_.pop_back()) {
    backend::unmap(device_, mapped_.back(), buffer_.bytes);
  }
}

void Endpoint::release(bool free) {
  const std::unique_lock lock(mutex_);
  if (free && buffer_.data) backend::release(device_, buffer_);
  buffer_ = {};
}

// Takes no lock, since a waiting call may hold one. The control block is never freed.
void Endpoint::stop() {
  const auto kind = static_cast<uint32_t>(FaultKind::kStopped);
  backend::copy(device_, &group_.control->fault.kind, &kind, sizeof(kind));
}

std::string Endpoint::fault() {
  const std::unique_lock lock(mutex_);
  backend::synchronize(device_);
  const auto control = std::make_unique<Control>();
  backend::copy(device_, control.get(), group_.control, offsetof(Control, progress));
  return fault_text(*control);
}

}  // namespace jax_ep
