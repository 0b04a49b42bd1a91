// A backend that runs the protocol for one rank, and records its messages in place of sending them.
// The peers do not run: they seem to signal just what this rank does, and their data reads as
// zeros. No row is moved.
#include "csrc/runtime/backend.h"

#include "csrc/counting/recorder.h"
#include "csrc/host/one_thread.h"
#include "csrc/host/work_items.h"
#include "csrc/ops/direct_combine.h"
#include "csrc/ops/dispatch.h"
#include "csrc/ops/large_plan.h"

namespace jax_ep {

using counting::Recorder;

inline bool Transport::is_available() { return true; }

// Adds to the words that the receivers would signal this rank on.
template <class PutOf>
int Transport::put_all(Control& control, int, int count, PutOf put_of) {
  Recorder::current().post();
  for (int i = 0; i < count; ++i) {
    const Put put = put_of(i);
    Recorder::current().put(put.source, put.bytes);
    constexpr int kWords = sizeof(Flags) / sizeof(uint64_t);
    put.signal[(put.to - control.epoch.topology.rank) * kWords] += put.increase;
  }
  return -1;
}

inline uint64_t Transport::peek_signal(uint64_t* signal) { return *signal; }

inline void Transport::acquire_signal(uint64_t*) { Recorder::current().wait(); }

// A call that has no fault releases and acquires only the signals within its node.
static thread_local uint64_t last_signal;
inline uint64_t Atomics::load_acquire(uint64_t*) { return last_signal; }
inline void Atomics::store_release(uint64_t*, uint64_t value) { last_signal = value; }
inline int Atomics::increment(int* word) { return ++*word; }
inline uint32_t Atomics::load_relaxed(uint32_t* word) { return *word; }
inline uint32_t Atomics::compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value) {
  return std::exchange(*word, *word == expected ? value : *word);
}
inline void Atomics::add(uint64_t* word, uint64_t value) { *word += value; }
inline void Atomics::store_max(uint64_t* word, uint64_t value) { *word = max(*word, value); }
inline void Atomics::fence_device() {}
inline void Atomics::fence_system() {}

inline uint64_t Timer::now_ns() { return 0; }
inline void Timer::back_off(uint32_t) {
  throw std::logic_error("the protocol waits for something that the counting backend never gives");
}

namespace {

struct RowOps {
  static constexpr bool kMayPlan = true, kHasWeightGrads = false;

  static void stage(const DispatchCall& call, const ScatterStep& step) {
    for (int i = 0; i < step.tile.tokens; ++i) {
      for (int target = 1; target < step.targets(); ++target) {
        note_row(staged_row(call, step, i, target));
      }
    }
  }
  static void make_rows(const DispatchCall&, const ScatterStep&) {}

  static void push_sums(const CombineCall&, const ReduceStep&) {}
  template <bool kIsOwner>
  static void add_up(const CombineCall& call, const ReduceStep& step) {
    if (kIsOwner) return;
    host::for_each_token(step, step.tokens_added_here(kIsOwner), [&](TokenOfRank token) {
      note_row(step.reserve_total(token, host::first_choice(call.routing, step, token) >= 0));
    });
  }

  static void copy_rows(const CombineCall&, const Step&, const DirectLists& lists) {
    for (int i = 0; i < lists.copies; ++i) note_row(lists.copy[i].to);
  }
  static void add_terms(const CombineCall&, const Step&, const DirectLists&) {}

  static void note_row(const std::byte* row) {
    if (row) Recorder::current().write_row(row);
  }
};

}  // namespace

namespace backend {

// operations.h names these, but a round trip across nodes without recovery launches none of them.
void entry_barrier(const Comm&, const MaxCall&, Stream) {
  throw std::logic_error("the counting backend has no entry barrier");
}
void small_plan(const Comm&, const PlanCall&, Stream) {
  throw std::logic_error("the counting backend plans only with a dispatch");
}

void direct_dispatch(const Comm&, const DispatchCall&, const PlanCall&, Stream) {
  throw std::logic_error("a direct dispatch is for one node");
}

void large_plan(const Comm& comm, const PlanCall& call, Stream) {
  Recorder::current().launch(1, [&](int) { count_choices(comm, call, 0, 1); });
  Recorder::current().launch(1, [&](int) { lay_out_rows(comm, call); });
  Recorder::current().launch(1, [&](int) { assign_rows(comm, call, 0, 1); });
}

void dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small, Stream) {
  Recorder::current().launch(call.channels,
                             [&](int i) { run_dispatch<RowOps>(comm, i, call, small); });
}

void combine(const Comm& comm, const CombineCall& call, Stream) {
  Recorder::current().launch(comm.layout.channels,
                             [&](int i) { run_combine<RowOps>(comm, i, call); });
}

void direct_combine(const Comm& comm, const CombineCall& call, Stream) {
  const Layout& layout = comm.layout;
  const Topology& topology = comm.control->epoch.topology;
  const int choices = call.tiling.tokens * call.routing.top_k;
  Recorder::current().launch(layout.channels, [&](int i) {
    // The neighbours would write the start of the slot, to say that they have pushed no row.
    const int64_t slot_at = layout.slot_at(i, comm.control->counters[i].steps % kNodeSlots);
    std::memset(topology.routes[topology.rank].buffer + slot_at, 0,
                layout.extent.sources * layout.extent.node_size * choices);
    run_direct_combine<RowOps>(comm, i, call);
  });
}

}  // namespace backend
}  // namespace jax_ep
