// A channel, and its signals within a node. docs/protocol.md explains the protocol.
//
// A Team is the threads that serve one channel: a block on the GPU, one thread on the host. All of
// them make the same calls here. cuda/team.cuh and host/team.h supply it.
#pragma once

#include "csrc/calls.h"
#include "csrc/control.h"

namespace jax_ep {

// One call's use of one channel. It talks only to the channel of the same index on the other ranks.
// Steps are numbered from 0 within the call.
template <class Team>
class Channel {
 public:
  JAX_EP_WORKER Channel(const Group& group, int index, uint64_t fingerprint)
      : group_(group),
        index_(index),
        fingerprint_(fingerprint),
        rank_(topology().rank),
        calls_(progress().calls),
        base_(progress().steps) {}

  // False if the call must not touch the buffers. `planning`: this launch is part of a plan.
  // `given` is the plan that an earlier call made, if it has one.
  JAX_EP_WORKER bool enter(bool planning, const Routing* given = nullptr) const {
    bool ok = true;
    if (Team::thread() == 0) {
      // Nothing is decided before all five are on their way.
      const bool had_failed = has_failed(), is_closed = !control().open;
      const bool interrupts = !planning & (control().planning != 0);
      const bool lacks_plan = given && given->has_failed();
      const bool overlaps = Team::swap_if(&progress().busy, 0, 1) != 0;
      ok = !(had_failed | is_closed | overlaps | interrupts | lacks_plan);
      if (__builtin_expect(!ok, false)) {
        if (!overlaps) progress().busy = 0;
        if (!had_failed) {
          fail(is_closed    ? FaultKind::kClosed
               : lacks_plan ? FaultKind::kFailedPlan
                            : FaultKind::kOverlap);
        }
      }
    }
    return Team::all(ok);
  }

  // Ends a call that took `steps` steps. With none, the call does not count on this channel yet.
  JAX_EP_WORKER void leave(int steps) const {
    if (Team::thread() != 0) return;
    progress().steps = base_ + steps;
    progress().calls = calls_ + (steps > 0);
    progress().busy = 0;
  }

  // Tells the node that this rank has come to the signal of `step`, and finished all before it.
  // `amend(signal)` may add to what each neighbour is told.
  template <class Amend>
  JAX_EP_WORKER void signal(int step, Amend amend) const {
    // Puts the whole team's reads and writes before the release below.
    Team::sync();
    if (layout().ranks == 1) return;
    JAX_EP_ROLLED
    for (int i = Team::thread() + 1; i < topology().node_size; i += Team::size()) {
      Signal* to = layout().signal(route(topology().neighbours[i]).buffer, index_, rank_);
      if (step == 0) to->fingerprint[parity()] = fingerprint_;
      amend(*to);
      // Pairs with the acquire in `await_neighbour`.
      Team::store_release(&to->step, stamp(step));
    }
  }
  JAX_EP_WORKER void signal(int step) const {
    signal(step, [](Signal&) {});
  }

  // Waits until the whole node has signalled `step`. False on a fault.
  JAX_EP_WORKER bool wait(int step) const {
    if (layout().ranks == 1) return true;
    bool ok = true;
    JAX_EP_ROLLED
    for (int i = Team::thread() + 1; ok && i < topology().node_size; i += Team::size()) {
      ok = await_neighbour(topology().neighbours[i], step);
    }
    // Puts the acquires before whatever the rest of the team does next.
    return Team::all(ok);
  }

  // One thread polls `arrived()`, until the deadline or a fault. Every wait goes through here.
  template <class Arrived>
  JAX_EP_WORKER bool await(int peer, Arrived arrived) const {
    const uint64_t start = Team::now_ns();
    bool ok = true;
    JAX_EP_ROLLED
    for (uint32_t polls = 0; ok && !arrived(); ++polls) {
      Team::pause(polls);
      if (polls % kPollsPerCheck != kPollsPerCheck - 1) continue;
      const uint64_t waited = since(start);
      if (waited > control().timeout_ns) fail(FaultKind::kTimeout, peer);
      if (waited > kHeedNs) heed();
      ok = !has_failed();
    }
    if (index_ == 0) Team::add(&control().tally.waited_ns[peer], since(start));
    return ok;
  }

  // For one thread. Fails the call if the host has halted this epoch.
  JAX_EP_WORKER void heed() const {
    if (Team::load_acquire(&control().desk->halted) < control().epoch.number) return;
    Team::swap_if(&control().fault, 0, static_cast<uint32_t>(FaultKind::kHalted));
  }

  // A GPU's clock can be set back.
  JAX_EP_WORKER static uint64_t since(uint64_t start) {
    return greater(Team::now_ns(), start) - start;
  }

  // Whether `peer`, which is in the call `theirs`, is in this one. It is a fault if not.
  JAX_EP_WORKER bool agrees(int peer, uint64_t theirs) const {
    if (theirs != fingerprint_) fail(FaultKind::kMismatch, peer, theirs);
    return theirs == fingerprint_;
  }

  // Records the fault, unless there is one already.
  JAX_EP_WORKER void fail(FaultKind kind, int peer = -1, uint64_t theirs = 0) const {
    if (Team::swap_if(&control().fault, 0, static_cast<uint32_t>(kind)) != 0) return;
    Fault& record = control().desk->fault;
    record.kind = kind;
    record.peer = peer;
    record.call = fingerprint_;
    record.theirs = theirs;
    // Pairs with the acquire in `Endpoint::fault`. A gate's new epoch cures only a timeout.
    Team::store_release(&record.epoch,
                        kind == FaultKind::kTimeout ? control().epoch.number : kEveryEpoch);
  }

  JAX_EP_WORKER bool has_failed() const { return Team::load_relaxed(&control().fault) != 0; }

  JAX_EP_WORKER const Group& group() const { return group_; }
  JAX_EP_WORKER Control& control() const { return *group_.control; }
  JAX_EP_WORKER Progress& progress() const { return control().progress[index_]; }
  JAX_EP_WORKER const Topology& topology() const { return control().epoch.topology; }
  JAX_EP_WORKER const Layout& layout() const { return group_.layout; }
  JAX_EP_WORKER int index() const { return index_; }
  JAX_EP_WORKER int rank() const { return rank_; }
  JAX_EP_WORKER int parity() const { return calls_ % 2; }
  JAX_EP_WORKER uint64_t fingerprint() const { return fingerprint_; }
  // What a flag holds once `step` is signalled.
  JAX_EP_WORKER uint64_t stamp(int step) const { return base_ + step + 1; }
  // A constant where the build has no network, so that its kernels lose the code for one.
  JAX_EP_WORKER bool spans_nodes() const { return Team::kHasNetwork && layout().lag(); }

  JAX_EP_WORKER Route route(int rank) const { return topology().routes[rank]; }
  JAX_EP_WORKER std::byte* own() const { return route(rank_).buffer; }
  JAX_EP_WORKER std::byte* slot(std::byte* buffer, int step) const {
    return layout().slot(buffer, index_, base_ + step);
  }
  // A lane's router weights, for the node to read.
  JAX_EP_WORKER float* weights(std::byte* buffer, int lane) const { return scalars(buffer, lane); }
  // The gradients of those weights, for the node to write.
  JAX_EP_WORKER float* dots(std::byte* buffer, int lane) const {
    return scalars(buffer, layout().extent.lanes + lane);
  }
  // This rank's own dots, as they come from the node at `distance`.
  JAX_EP_WORKER float* dots_from(int distance) const {
    return scalars(own(), 2 * layout().extent.lanes + distance - 1);
  }

 private:
  JAX_EP_WORKER float* scalars(std::byte* buffer, int area) const {
    return layout().scalars(buffer, index_, parity(), area);
  }

  JAX_EP_WORKER bool await_neighbour(int peer, int step) const {
    Signal* from = layout().signal(own(), index_, peer);
    // Pairs with the release in `signal`.
    if (!await(peer, [&] { return Team::load_acquire(&from->step) >= stamp(step); })) return false;
    if (step > 0) return true;
    if (!agrees(peer, from->fingerprint[parity()])) return false;
    const int dissenter = from->dissenter[parity()];
    if (dissenter != 0) fail(FaultKind::kMismatch, dissenter - 1, from->dissent[parity()]);
    return dissenter == 0;
  }

  static constexpr uint32_t kPollsPerCheck = 64;
  // Reading the host's memory takes microseconds, so short waits don't.
  static constexpr uint64_t kHeedNs = 5'000'000;

  const Group& group_;
  const int index_;
  const uint64_t fingerprint_;
  const int rank_;
  const uint32_t calls_;
  const uint64_t base_;
};

}  // namespace jax_ep
