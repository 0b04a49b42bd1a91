// A backend that runs the protocol for one rank, and records its messages in place of sending them.
// The peers do not run: every wait ends at once, and their data reads as zeros. No row is moved.
#include "csrc/runtime/backend.h"

#include "csrc/counting/recorder.h"
#include "csrc/host/one_thread.h"
#include "csrc/ops/combine.h"
#include "csrc/ops/dispatch.h"
#include "csrc/ops/large_plan.h"

namespace jax_ep {

using counting::Recorder;

inline bool Transport::is_available() { return true; }

inline bool Transport::put_with_signal(Control&, int, int, void*, const void* source, int64_t bytes,
                                       uint64_t*, uint64_t) {
  Recorder::current().put(static_cast<const std::byte*>(source), bytes);
  return true;
}

inline bool Transport::test_signal(uint64_t* signal, uint64_t value) {
  Recorder::current().wait(signal, value);
  return true;
}

// A call that has no fault acquires only its neighbours' step counts, and they are always ahead.
inline uint64_t Atomics::load_acquire(uint64_t*) { return UINT64_MAX; }
inline void Atomics::store_release(uint64_t* word, uint64_t value) { *word = value; }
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

  template <class Target>
  static void stage(const DispatchCall&, const Step& step, Target target) {
    note_rows(step, target);
  }
  static void pull(const DispatchCall&, const Step&) {}

  static void push_sums(const CombineCall&, const Step&) {}
  template <bool kIsOwner, class Target>
  static void add_up(const CombineCall&, const Step& step, int, const Inboxes&, Target target) {
    if (!kIsOwner) note_rows(step, target);
  }

  template <class Target>
  static void note_rows(const Step& step, Target target) {
    for (int i = 0; i < step.tile.tokens; ++i) {
      if (const std::byte* row = target(i)) Recorder::current().write_row(row);
    }
  }
};

// The peers' fingerprints read as zero, so this rank's must be zero too.
template <class Call>
Call agreed(Call call) {
  call.fingerprint = 0;
  return call;
}

}  // namespace

namespace backend {

// operations.h names these two, but a round trip without recovery launches neither.
void entry_barrier(const Comm&, const MaxCall&, Stream) {
  throw std::logic_error("the counting backend has no entry barrier");
}
void small_plan(const Comm&, const PlanCall&, Stream) {
  throw std::logic_error("the counting backend plans only with a dispatch");
}

void count_choices(const Comm& comm, const PlanCall& call, Stream) {
  Recorder::current().launch(1, [&](int) { jax_ep::count_choices(comm, agreed(call), 0, 1); });
}

void finish_plan(const Comm& comm, const PlanCall& call, Stream) {
  Recorder::current().launch(1, [&](int) { lay_out_rows(comm, agreed(call)); });
  Recorder::current().launch(1, [&](int) { assign_rows(comm, agreed(call), 0, 1); });
}

void dispatch(const Comm& comm, const DispatchCall& call, const PlanCall& small, Part part,
              Stream) {
  Recorder::current().launch(small.channels ? small.channels : comm.layout.channels, [&](int i) {
    run_dispatch<RowOps>(comm, i, agreed(call), agreed(small), part);
  });
}

void combine(const Comm& comm, const CombineCall& call, Stream) {
  Recorder::current().launch(comm.layout.channels,
                             [&](int i) { run_combine<RowOps>(comm, i, agreed(call)); });
}

}  // namespace backend
}  // namespace jax_ep
