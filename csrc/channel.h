// The protocol between ranks, which every backend runs. docs/protocol.md explains it.
//
// A Team is the threads that serve one channel: a block on the GPU, one thread on the host. All of
// them make the same calls here. cuda/team.cuh and host/team.h supply it.
#pragma once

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
        rank_(group.control->rank),
        parity_(static_cast<int>(progress().calls % 2)),
        base_(progress().steps) {}

  // False if the call must not touch the buffers. `planning`: this launch is part of a plan.
  JAX_EP_WORKER bool enter(bool planning) {
    bool ok = true;
    if (Team::thread() == 0) {
      const bool overlaps = Team::swap_if(&progress().busy, 0, 1) != 0;
      if (!control().open) fail(FaultKind::kClosed);
      if (overlaps || (!planning && control().planning)) fail(FaultKind::kOverlap);
      ok = !has_failed();
    }
    return Team::all(ok);
  }

  // Ends a call that took `steps` steps. With none, the call does not count on this channel yet.
  JAX_EP_WORKER void leave(int steps) {
    if (Team::thread() != 0) return;
    progress().steps = base_ + steps;
    progress().calls += steps > 0;
    progress().busy = 0;
  }

  // Tells every peer that this rank has filled `step`, and finished all that it did before.
  JAX_EP_WORKER void signal(int step) {
    // Puts the whole team's reads and writes before the release below.
    Team::sync();
    for (int i = Team::thread() + 1; i < layout().ranks; i += Team::size()) {
      Signal* to = layout().signal(buffer(peer(i)), index_, rank_);
      if (step == 0) to->fingerprint[parity_] = fingerprint_;
      // Pairs with the acquire in `await_peer`.
      Team::store_release(&to->step, base_ + step + 1);
    }
  }

  // Waits until every peer has signalled `step`. False on a fault.
  JAX_EP_WORKER bool wait(int step) {
    bool ok = true;
    for (int i = Team::thread() + 1; ok && i < layout().ranks; i += Team::size()) {
      ok = await_peer(peer(i), step);
    }
    // Puts the acquires before whatever the rest of the team does next.
    return Team::all(ok);
  }

  JAX_EP_WORKER bool meet(int step) {
    signal(step);
    return wait(step);
  }

  // Records the fault, unless there is one already.
  JAX_EP_WORKER void fail(FaultKind kind, int peer = -1, uint64_t theirs = 0) {
    Fault& fault = control().fault;
    if (Team::swap_if(&fault.kind, 0, static_cast<uint32_t>(kind)) != 0) return;
    fault.peer = peer;
    fault.call = fingerprint_;
    fault.theirs = theirs;
  }

  JAX_EP_WORKER const Layout& layout() const { return group_.layout; }
  JAX_EP_WORKER int rank() const { return rank_; }
  JAX_EP_WORKER int parity() const { return parity_; }
  // The rank `distance` further round the group. Walking by distance spreads the load on the links.
  JAX_EP_WORKER int peer(int distance) const {
    const int sum = rank_ + distance;
    return sum < layout().ranks ? sum : sum - layout().ranks;
  }

  JAX_EP_WORKER std::byte* buffer(int rank) const { return control().buffers[rank]; }
  JAX_EP_WORKER std::byte* slot(int rank, int step) const {
    return layout().slot(buffer(rank), index_, base_ + step);
  }
  // The part of `owner`'s slot that `writer` fills in a combine.
  JAX_EP_WORKER std::byte* section(int owner, int writer, int step) const {
    return slot(owner, step) + writer * layout().section_bytes;
  }
  JAX_EP_WORKER float* weights(int rank) const {
    return layout().weights(buffer(rank), index_, parity_);
  }
  JAX_EP_WORKER float* dots(int rank) const { return layout().dots(buffer(rank), index_); }

 private:
  JAX_EP_WORKER Control& control() const { return *group_.control; }
  JAX_EP_WORKER Progress& progress() const { return control().progress[index_]; }
  JAX_EP_WORKER bool has_failed() const { return Team::load_relaxed(&control().fault.kind) != 0; }

  JAX_EP_WORKER bool await_peer(int peer, int step) {
    Signal* from = layout().signal(buffer(rank_), index_, peer);
    uint64_t deadline = 0;
    // Pairs with the release in `signal`.
    for (uint32_t polls = 0; Team::load_acquire(&from->step) <= base_ + step; ++polls) {
      Team::pause(polls);
      if (polls % kPollsPerCheck != kPollsPerCheck - 1) continue;
      const uint64_t now = Team::now_ns();
      if (deadline == 0) deadline = now + control().timeout_ns;
      if (now > deadline) fail(FaultKind::kTimeout, peer);
      if (has_failed()) return false;
    }
    if (step > 0 || from->fingerprint[parity_] == fingerprint_) return true;
    fail(FaultKind::kMismatch, peer, from->fingerprint[parity_]);
    return false;
  }

  static constexpr uint32_t kPollsPerCheck = 64;

  const Group& group_;
  const int index_;
  const uint64_t fingerprint_;
  const int rank_, parity_;
  const uint64_t base_;
};

// Moves `tiles` tiles as the steps from `first_step` on, filling one step ahead of draining. The
// first `filled` tiles (0 or 1) have been filled and signalled already.
//
// Signals double as credits. A rank fills step n after it has seen every peer's signal of step
// n - 2, and a peer sends that signal after it has drained step n - 4, the slot's last use.
template <class Team, class Fill, class Drain>
JAX_EP_WORKER bool pipeline(Channel<Team>& channel, int first_step, int tiles, int filled,
                            Fill fill, Drain drain) {
  static_assert(kSlots >= 4);
  for (int i = filled; i <= tiles; ++i) {
    if (i < tiles) {
      fill(i, first_step + i);
      channel.signal(first_step + i);
    }
    if (i > 0) {
      if (!channel.wait(first_step + i - 1)) return false;
      drain(i - 1, first_step + i - 1);
    }
  }
  return true;
}

}  // namespace jax_ep
