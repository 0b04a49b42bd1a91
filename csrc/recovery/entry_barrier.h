// The barrier before each call of a group that has on_timeout="exclude".
//
// The ranks meet before any of them touches the call. If one is missing, the others pause here
// while their hosts agree on a new epoch, and then make the call without it. So a rank that stalls
// between calls costs the others no result. One block runs the barrier, with no call beside it, so
// it can safely replace the topology that calls read.
//
// The barrier computes a maximum over the group. Before a call that takes a plan, its operands are
// the plans' failure flags: after a recovery some ranks may hold a good plan and others not, and
// the call must then fail on all of them. An `all_reduce_max` is just this barrier, with the
// caller's operand.
#pragma once

#include "csrc/network/maximum.h"

namespace jax_ep {

// A pause gives up after this long. That is several times what the hosts take to agree on a new
// epoch, even when one process never answers.
constexpr uint64_t kMaxPauseNs = 90'000'000'000;

class EntryBarrier {
 public:
  JAX_EP_DEVICE EntryBarrier(const Comm& comm, const MaxCall& call)
      : comm_(comm),
        call_(call),
        control_(*comm.control),
        host_(*control_.host),
        progress_(host_.barriers) {}

  // The whole block calls it. Only thread 0 talks to the host.
  JAX_EP_DEVICE void run() {
    const bool is_leader = Block::thread() == 0;
    if (is_leader) begin();
    Block::sync();
    while (!meet() && Block::all(!is_leader || pause())) {
    }
    if (!is_leader) return;
    if (call_.result) *call_.result = result_;
    // Every release of `progress_` in this class pairs with a load in `Endpoint::halt`.
    Atomics::store_release(&progress_.result, result_);
    Atomics::store_release(&progress_.left, number_);
  }

 private:
  JAX_EP_DEVICE void begin() {
    number_ = progress_.begun + 1;
    Atomics::store_release(&progress_.begun, number_);
    change_fault(control_, FaultKind::kSkipped, FaultKind::kNone);
    // This fence pairs with `Endpoint::halt`: either the host sees that this barrier has begun, or
    // this barrier sees the halt.
    Atomics::fence_system();
    fail_if_halted(control_);
  }

  // Waits for the other ranks, and sets `result_` to the maximum. Returns false on a fault.
  JAX_EP_DEVICE bool meet() {
    const bool has_met = find_maximum(comm_, call_, result_, [&] {
      if (Block::thread() == 0) Atomics::store_release(&progress_.entered, number_);
    });
    if (!has_met) return false;
    const bool some_plan_failed = Block::thread() == 0 && !call_.result && result_ > 0;
    if (some_plan_failed && change_fault(control_, FaultKind::kNone, FaultKind::kSkipped)) {
      Atomics::store_release(&progress_.skips, progress_.skips + 1);
    }
    return true;
  }

  // Waits for the host to offer a new epoch. Returns true if the ranks are to meet again in it.
  JAX_EP_DEVICE bool pause() {
    const uint64_t start = Timer::now_ns();
    for (uint32_t polls = 0;; Timer::back_off(++polls)) {
      const FaultKind kind{Atomics::load_relaxed(&control_.fault)};
      if (kind != FaultKind::kTimeout && kind != FaultKind::kHalted) return false;
      // This acquire pairs with the last store of `Endpoint::resume`.
      const uint64_t offered = Atomics::load_acquire(&host_.offered);
      const uint64_t halted = Atomics::load_acquire(&host_.halted);
      if (offered > max(halted, control_.epoch.number) && claim(offered)) return resume(kind);
      Atomics::store_release(&progress_.paused, number_);
      if (halted == kEveryEpoch) return false;
      if (Timer::since(start) > kMaxPauseNs &&
          change_fault(control_, kind, FaultKind::kAbandoned)) {
        // This release pairs with the acquire in `Endpoint::fault`.
        Atomics::store_release(&progress_.abandoned, call_.fingerprint);
      }
    }
  }

  // Tries to take the offered epoch. If it returns true, the host will not change the offer until
  // this barrier pauses again or ends.
  JAX_EP_DEVICE bool claim(uint64_t offered) const {
    Atomics::store_release(&progress_.paused, 0);
    // This fence pairs with `Endpoint::halt`: either the host sees that the pause is over, or this
    // barrier sees the new halt.
    Atomics::fence_system();
    return Atomics::load_acquire(&host_.halted) < offered;
  }

  JAX_EP_DEVICE bool resume(FaultKind fault) {
    if (number_ >= host_.resume_at) {
      control_.begin(host_.next);
      return change_fault(control_, fault, FaultKind::kNone);
    }
    // A peer has passed this barrier and will not come to it again, so the call after it fails. The
    // program may branch on the maximum, so this rank takes the result that the peer got.
    if (number_ + 1 == host_.resume_at) result_ = host_.missed_result;
    return false;
  }

  const Comm& comm_;
  const MaxCall& call_;
  Control& control_;
  HostControl& host_;
  BarrierProgress& progress_;
  // Only thread 0 keeps these members up to date.
  uint64_t number_ = 0;
  int32_t result_ = kNoResult;
};

}  // namespace jax_ep
