// How the warps add up a list of sums. A warp keeps the loads of several terms in flight, also from
// the end of one sum into the next, so it does not wait for the memory's latency on each.
#pragma once

#include "csrc/cuda/async_copy.cuh"
#include "csrc/cuda/sum.cuh"
#include "csrc/cuda/work_items.cuh"

namespace jax_ep::gpu {

// A term of a sum: one of the experts' rows, a sum that another rank has sent, or the addend.
struct alignas(16) Summand {
  static constexpr int kMost = 1536;
  static_assert(kMost >= kMaxTopK + kMaxRanks + 1);

  const std::byte* row;  // Null stands for zeros.
  float weight;
  int16_t choice;  // For a row of the experts.
  bool was_sent;
};

using SumList = WorkList<Summand>;

// Goes through one warp's terms. A task is one part of the columns of one item, and a warp takes
// every kWarps-th task. Each item must have a term.
class TermCursor {
 public:
  struct Place {
    int entry;  // It is -1 after the warp's last term.
    int part;
    int ended;  // The item of which this is the last term, or -1.
  };

  __device__ __forceinline__ TermCursor(const SumList& list, int parts)
      : list_(list), parts_(parts), stride_(divide(kWarps, parts)) {
    stride_ = {opaque(stride_.quotient), opaque(stride_.remainder)};
    const auto [item, part] = divide(warp(), parts);
    begin_task(item, part);
  }

  __device__ __forceinline__ Place next() {
    if (entry_ != last_) return {entry_++, part_, -1};
    const Place place{entry_, part_, item_};
    const int part = part_ + stride_.remainder, carry = part >= parts_;
    if (entry_ >= 0) begin_task(item_ + stride_.quotient + carry, part - carry * parts_);
    return place;
  }

 private:
  __device__ __forceinline__ void begin_task(int item, int part) {
    item_ = item;
    part_ = part;
    entry_ = last_ = -1;
    if (item >= list_.size) return;
    entry_ = list_.items[item].first;
    last_ = entry_ + list_.items[item].size - 1;
  }

  const SumList& list_;
  const int parts_;
  Division stride_;
  int item_, part_, entry_, last_;
};

// A segment of one term, in whichever of the two formats it has. They share their registers.
template <class Row, class Sent, class Segment>
class LoadedTerm {
 public:
  __device__ __forceinline__ void load(const Summand& term, const Segment& segment, Sent sent) {
    if (kFormatsDiffer && term.was_sent) return load_as(sent, segment, term.row);
    load_as(Row(), segment, term.row);
  }

  __device__ __forceinline__ void add_to(Sum<Segment>& sum, const Summand& term) const {
    if (kFormatsDiffer && term.was_sent) return sum.add(as<Sent>(), 1.0f);
    sum.add(as<Row>(), term.weight);
  }

 private:
  static constexpr bool kFormatsDiffer = !std::is_same_v<Row, Sent>;

  template <class Format>
  __device__ __forceinline__ void load_as(Format format, Segment segment, const std::byte* row) {
    Fragment<Format, Segment> fragment;
    fragment.load_or_zero(format, segment, row);
    *this = {};
    std::memcpy(words_, &fragment, sizeof(fragment));
  }

  template <class Format>
  __device__ __forceinline__ Fragment<Format, Segment> as() const {
    Fragment<Format, Segment> fragment;
    std::memcpy(&fragment, words_, sizeof(fragment));
    return fragment;
  }

  uint32_t words_[max(sizeof(Fragment<Row, Segment>), sizeof(Fragment<Sent, Segment>)) / 4];
};

#ifdef JAX_EP_RING
template <class Segment, class Row>
__device__ __forceinline__ void add_up_through_ring(const SumList& list, int width) {
  constexpr int kStages = JAX_EP_RING, kDepth = Segment::kDepth;
  using Ring = uint4[kWarps][kStages][kDepth][kWarp];
  auto& ring = shared_part<Ring, kWorkspaceBytes + kChannelBytes, sizeof(Ring)>()[warp()];
  TermCursor loading(list, Segment::count(width)), adding = loading;
  Sum<Segment> sum;
  JAX_EP_NO_UNROLL
  for (int i = -kStages, stage = 0;; ++i, stage = stage == kStages - 1 ? 0 : stage + 1) {
    TermCursor::Place place{0, 0, -1};
    if (i >= 0) {
      place = adding.next();
      if (place.entry < 0) return;
      wait_for_copies<kStages - 1>();
      Fragment<Row, Segment> term;
      for (int d = 0; d < kDepth; ++d) term.bits[d].vector.words[0] = ring[stage][d][lane()];
      sum.add(term, list.entries[place.entry].weight);
    }
    if (const TermCursor::Place ahead = loading.next(); ahead.entry >= 0) {
      const auto* row = reinterpret_cast<const typename Row::Element*>(list.entries[ahead.entry].row);
      const int end = row ? width : 0;
      Segment(ahead.part, width).for_each([&](int d, Column column) {
        start_copy(&ring[stage][d][lane()], column.in(row), column.is_below(end));
      });
    }
    commit_copies();
    if (place.ended < 0) continue;
    sum.store(Row(), {place.part, width}, list.items[place.ended].peer);
    sum = {};
  }
}
#endif

// Writes the sum of each item's terms, of `width` columns, to its `peer` in the format `out`. The
// whole block calls it.
template <class Segment, class Row, class Sent, class Out>
__device__ __forceinline__ void add_up_items(const SumList& list, int width, Sent sent, Out out) {
#ifdef JAX_EP_RING
  if constexpr (std::is_same_v<Row, Sent> && std::is_same_v<Row, Out> && Segment::N * sizeof(typename Row::Element) == 16)
    return add_up_through_ring<Segment, Row>(list, width);
#endif
  struct Stage {
    TermCursor::Place place;
    LoadedTerm<Row, Sent, Segment> term;
  };

  TermCursor cursor(list, Segment::count(width));
  const auto load = [&](Stage& stage) {
    const TermCursor::Place place = stage.place = cursor.next();
    if (place.entry >= 0) stage.term.load(list.entries[place.entry], {place.part, width}, sent);
  };
  Sum<Segment> sum;
  // Adds a stage's term, and loads a later one in its place. Returns false if it had none.
  const auto add = [&](Stage& stage) {
    const TermCursor::Place place = stage.place;
    if (place.entry < 0) return false;
    stage.term.add_to(sum, list.entries[place.entry]);
    load(stage);
    if (place.ended >= 0) {
      sum.store(out, {place.part, width}, list.items[place.ended].peer);
      sum = {};
    }
    return true;
  };

  Stage even = {}, odd = {};
  load(even);
  load(odd);
  while (add(even) && add(odd)) {
  }
}

}  // namespace jax_ep::gpu
