#include "csrc/endpoint.h"

#include <algorithm>
#include <stdexcept>

namespace jax_ep {
namespace {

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
      group_{layout, reinterpret_cast<Control*>(backend::allocate(device, sizeof(Control)).data)},
      record_(backend::allocate_record(device)),
      buffers_(device, layout.total_bytes) {
  close();
}

template <class T>
T Endpoint::peek(const T& word) const {
  T value;
  backend::copy(device_, &value, &word, sizeof(T));
  return value;
}

template <class T>
void Endpoint::poke(T& word, T value) const {
  backend::copy(device_, &word, &value, sizeof(T));
}

std::string Endpoint::prepare(int index, uintptr_t symmetric) {
  const std::lock_guard lock(memory_);
  networks_.erase(index);
  prepared_ = index;
  return buffers_.prepare(index, symmetric);
}

void Endpoint::describe_epoch(const Membership& membership, Epoch& epoch) {
  const std::lock_guard lock(memory_);
  const auto reach = [&](int peer) {
    try {
      return buffers_.reach(membership.addresses.at(peer), membership.symmetric.at(peer));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error("rank " + std::to_string(membership.rank) +
                               " cannot map the buffer of rank " + std::to_string(peer) + ": " +
                               error.what());
    }
  };
  Topology& topology = epoch.topology;
  topology.describe(membership.nodes, membership.rank);
  const Extent& extent = layout().extent;
  if (topology.lanes > extent.lanes || topology.lanes * topology.node_size > extent.inboxes) {
    throw std::runtime_error("too few ranks of this node are left to forward for the others");
  }
  // Only the ranks of this node are mapped, so no call can reach another node's memory.
  for (int i = 0; i < topology.node_size; ++i) {
    topology.routes[topology.neighbours[i]].buffer = reach(topology.neighbours[i]);
  }
  for (int peer = 0; peer < layout().ranks; ++peer) {
    topology.routes[peer].buffer = topology.routes[topology.routes[peer].via].buffer;
    topology.processes[peer] = membership.processes.at(peer);
  }
  auto& network = networks_[prepared_];
  if (topology.nodes > 1) {
    network = backend::open_network(buffers_.newest(), topology, membership.queues, reach);
  }
  epoch.network = network.get();
  epoch.first_step = membership.first_step;
  epoch.number = ++epoch_;
}

void Endpoint::connect(const Membership& membership) {
  const std::unique_lock lock(calls_);
  const auto control = settle();
  describe_epoch(membership, control->next = {});
  control->begin_next_epoch();
  control->fault = 0;
  control->gates = {};
  control->open = 1;
  control->position = membership.position;
  control->timeout_ns = static_cast<uint64_t>(std::min(membership.timeout_seconds, 1e9) * 1e9);
  backend::copy(device_, group_.control, control.get(), sizeof(Control));
  connected_ = true;
}

void Endpoint::close() {
  const auto closed = std::make_unique<Control>();
  closed->record = record_;
  closed->epoch.number = ++epoch_;
  backend::copy(device_, group_.control, closed.get(), sizeof(Control));
}

void Endpoint::disconnect() {
  const std::unique_lock lock(calls_);
  connected_ = false;
  settle();
  close();
  const std::lock_guard memory(memory_);
  networks_.clear();
  buffers_.unmap_peers();
}

void Endpoint::release(bool free) {
  const std::lock_guard lock(memory_);
  buffers_.release(free);
}

int64_t Endpoint::bytes_held() {
  const std::lock_guard lock(memory_);
  return buffers_.bytes_held();
}

std::optional<Fault> Endpoint::fault() const {
  // Pairs with the release in `Channel::fail`.
  if (__atomic_load_n(&record_->epoch, __ATOMIC_ACQUIRE) != epoch_) return {};
  return *record_;
}

void Endpoint::stop() { poke(group_.control->fault, static_cast<uint32_t>(FaultKind::kStopped)); }

// False if the rank has a fault that no new epoch would cure.
bool Endpoint::pause_gates() {
  Control& control = *group_.control;
  poke<uint64_t>(control.gates.resume_at, 0);
  const FaultKind kind{peek(control.fault)};
  const bool is_curable = kind == FaultKind::kNone || kind == FaultKind::kTimeout ||
                          kind == FaultKind::kHalted || kind == FaultKind::kSkipped;
  if (is_curable) poke(control.fault, static_cast<uint32_t>(FaultKind::kHalted));
  return is_curable;
}

std::optional<Standing> Endpoint::halt() {
  const bool can_resume = pause_gates();
  // The fault is in place before this read. See `Gate::begin`.
  const Gates& gates = group_.control->gates;
  const uint64_t begun = peek(gates.begun);
  const bool has_left = peek(gates.left) >= begun;
  if (!has_left && peek(gates.paused) != begun) return {};
  return Standing{peek(gates.entered), begun + has_left, can_resume};
}

void Endpoint::resume(const Membership& membership, uint64_t resume_at) {
  const auto next = std::make_unique<Epoch>();
  describe_epoch(membership, *next);
  pause_gates();
  backend::copy(device_, &group_.control->next, next.get(), sizeof(Epoch));
  // Pairs with the acquire in `Gate::pause`.
  poke(group_.control->gates.resume_at, resume_at);
}

// Waits for all that is under way, and reads the control block. The caller holds `calls_`.
std::unique_ptr<Control> Endpoint::settle() {
  backend::synchronize(device_);
  const std::lock_guard lock(memory_);
  for (const auto& [index, network] : networks_) {
    if (network) network->drain();
  }
  auto control = std::make_unique<Control>();
  backend::copy(device_, control.get(), group_.control, sizeof(Control));
  return control;
}

void Endpoint::wait() {
  const std::unique_lock lock(calls_);
  backend::synchronize(device_);
}

std::unique_ptr<Tally> Endpoint::tally(bool reset) {
  const std::unique_lock lock(calls_);
  backend::synchronize(device_);
  auto tally = std::make_unique<Tally>();
  Tally* kept = &group_.control->tally;
  backend::copy(device_, tally.get(), kept, sizeof(Tally));
  if (reset) backend::zero(device_, reinterpret_cast<std::byte*>(kept), sizeof(Tally));
  return tally;
}

std::pair<std::vector<int64_t>, std::vector<int64_t>> Endpoint::traffic() {
  const std::unique_lock lock(calls_);
  const auto control = settle();
  std::vector<int64_t> sent;
  for (int i = 0; i < layout().channels; ++i) sent.push_back(control->progress[i].bytes_sent);
  const std::lock_guard memory(memory_);
  const auto& network = networks_[prepared_];
  return {sent, network ? network->carried() : std::vector<int64_t>{}};
}

int64_t Endpoint::bytes_shared() {
  const std::unique_lock lock(calls_);
  int64_t bytes = 0;
  const auto control = settle();
  for (const Progress& progress : control->progress) bytes += progress.bytes_shared;
  return bytes;
}

}  // namespace jax_ep
