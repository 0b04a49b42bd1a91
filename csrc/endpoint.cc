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

uint64_t load(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_SEQ_CST); }
void store(uint64_t& word, uint64_t value) { __atomic_store_n(&word, value, __ATOMIC_SEQ_CST); }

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
      desk_(*backend::allocate_desk(device)),
      buffers_(device, layout.total_bytes) {
  close();
}

std::string Endpoint::prepare(int index, uintptr_t symmetric, bool is_spare) {
  const std::lock_guard lock(memory_);
  networks_.erase(index);
  if (!is_spare) prepared_ = index;
  return buffers_.prepare(index, symmetric, is_spare);
}

// The caller holds `memory_`.
std::byte* Endpoint::reach(const Membership& membership, int peer) {
  try {
    return buffers_.reach(membership.addresses.at(peer), membership.symmetric.at(peer));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("rank " + std::to_string(membership.rank) +
                             " cannot map the buffer of rank " + std::to_string(peer) + ": " +
                             error.what());
  }
}

void Endpoint::map_node(const Membership& membership) {
  const std::lock_guard lock(memory_);
  for (int peer = 0; peer < layout().ranks; ++peer) {
    if (membership.nodes.at(peer) == membership.nodes.at(membership.rank)) reach(membership, peer);
  }
}

void Endpoint::describe_epoch(const Membership& membership, Epoch& epoch) {
  const std::lock_guard lock(memory_);
  const auto reach = [&](int peer) { return this->reach(membership, peer); };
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
    network = backend::open_network(buffers_.own(prepared_), topology, membership.queues, reach);
  }
  epoch.network = network.get();
  epoch.first_step = membership.first_step;
  epoch.number = ++epoch_;
}

void Endpoint::connect(const Membership& membership) {
  const std::unique_lock lock(calls_);
  const auto control = settle();
  describe_epoch(membership, desk_.next = {});
  control->begin(desk_.next);
  clear_desk();
  control->fault = 0;
  control->open = 1;
  control->position = membership.position;
  control->timeout_ns = static_cast<uint64_t>(std::min(membership.timeout_seconds, 1e9) * 1e9);
  backend::copy(device_, group_.control, control.get(), sizeof(Control));
  connected_ = true;
}

// No call is running.
void Endpoint::clear_desk() {
  Gates& gates = desk_.gates;
  for (uint64_t* word : {&desk_.fault.epoch, &desk_.halted, &gates.begun, &gates.entered,
                         &gates.paused, &gates.left, &gates.abandoned}) {
    store(*word, 0);
  }
}

void Endpoint::close() {
  clear_desk();
  const auto closed = std::make_unique<Control>();
  closed->desk = &desk_;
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
  // These pair with the releases in `Gate::pause` and `Channel::fail`.
  if (const uint64_t call = load(desk_.gates.abandoned)) {
    return Fault{kEveryEpoch, FaultKind::kAbandoned, -1, call, 0};
  }
  if (load(desk_.fault.epoch) < epoch_) return {};
  return desk_.fault;
}

uint64_t Endpoint::skips() const { return load(desk_.gates.skips); }

void Endpoint::stop() {
  store(desk_.halted, kEveryEpoch);
  if (layout().gated) return;
  // With no gate, only a call that waits reads the desk.
  const auto stopped = static_cast<uint32_t>(FaultKind::kStopped);
  backend::copy(device_, &group_.control->fault, &stopped, sizeof(stopped));
}

std::optional<Standing> Endpoint::halt() {
  // The order is in place before the gates are read. See `Gate::begin` and `Gate::claim`.
  uint64_t halted = load(desk_.halted);
  while (!__atomic_compare_exchange_n(&desk_.halted, &halted, std::max<uint64_t>(halted, epoch_),
                                      false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
  }
  const Gates& gates = desk_.gates;
  const uint64_t begun = load(gates.begun);
  const bool has_left = load(gates.left) >= begun;
  if (!has_left && load(gates.paused) != begun) return {};
  const auto found = fault();
  const bool can_resume = halted != kEveryEpoch && !(found && found->epoch == kEveryEpoch);
  return Standing{load(gates.entered), begun + has_left, can_resume};
}

void Endpoint::resume(const Membership& membership, uint64_t resume_at) {
  describe_epoch(membership, desk_.next = {});
  desk_.resume_at = resume_at;
  // Pairs with the acquire in `Gate::pause`.
  store(desk_.offered, desk_.next.number);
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
