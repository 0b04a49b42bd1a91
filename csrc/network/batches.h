// Finds the rows that a strip's tokens have on this rank, and turns them into work for the warps.
#pragma once

#include "csrc/network/strip.h"
#include "csrc/ops/work_list.h"

namespace jax_ep {

// Calls `use(index, i, k, row)` for each row that this rank has for choice `k` of the strip's token
// `i` of the rank `source_of(index)`, for each index from `first` up to `end`. `source_of` gives -1
// for no rank. The calls come from any threads, in any order.
template <class SourceOf, class Use>
JAX_EP_DEVICE void for_each_row(const Routing& routing, const Strip& strip, int first, int end,
                                SourceOf source_of, Use use) {
  const int low = strip.tile.first * routing.top_k, choices = strip.tile.tokens * routing.top_k;
  if (choices == 0) return;
  // The first warp may be busy with a signal.
  block_for_reversed(
      (end - first) * (routing.row_of ? choices : routing.local_experts), [&](int n) {
        const auto [j, offset] = divide(n, end - first);
        const int index = first + offset, source = source_of(index);
        if (source < 0) return;
        const auto use_choice = [&](int choice, int row) {
          const auto [i, k] = divide(choice, routing.top_k);
          use(index, i, k, row);
        };
        if (routing.row_of) {
          const int32_t row = routing.row_of[routing.choice(source, 0) + low + j];
          if (routing.is_row(row)) use_choice(j, row);
          return;
        }
        // A thread takes the run of the local expert `j`. As unsigned numbers, its choices are
        // sorted.
        const int32_t* run = routing.runs + j * strip.channel.layout().ranks + source;
        const auto* choice_of = reinterpret_cast<const uint32_t*>(routing.choice_of);
        int row = max(run[0], 0);
        const int last = min(run[1], routing.capacity);
        for (int top = last; row < top;) {
          const int middle = row + (top - row) / 2;
          if (choice_of[middle] < static_cast<uint32_t>(low)) {
            row = middle + 1;
          } else {
            top = middle;
          }
        }
        JAX_EP_NO_UNROLL
        for (; row < last && choice_of[row] - low < static_cast<uint32_t>(choices); ++row) {
          use_choice(choice_of[row] - low, row);
        }
      });
}

// A row or a term that has been found. Those of one unit of one source make one work item, in which
// they are sorted by their order.
struct Found {
  static constexpr int kOrderBits = 11, kUnitBits = 10;
  static_assert(kMaxTopK + kMaxRanks <= 1 << kOrderBits && kBatchRows <= 1 << kUnitBits);

  Pair pair;

  JAX_EP_DEVICE static Found of(int source, int unit, int order, int value) {
    const uint32_t key = (source << kUnitBits | unit) << kOrderBits | order;
    return {{key, static_cast<uint32_t>(value)}};
  }
  JAX_EP_DEVICE int source() const { return pair.key >> (kUnitBits + kOrderBits); }
  JAX_EP_DEVICE int unit() const { return pair.key >> kOrderBits & ((1 << kUnitBits) - 1); }
  JAX_EP_DEVICE int order() const { return pair.key & ((1 << kOrderBits) - 1); }
  JAX_EP_DEVICE int value() const { return pair.value; }

  // Adds it to the batch. Any threads may call this at once.
  JAX_EP_DEVICE void keep() const {
    NetworkMemory& memory = NetworkMemory::get();
    const int size = Atomics::increment(&memory.found_size);
    if (size <= kBatchRows) memory.found[size - 1] = pair;
  }
  // Only a corrupted plan has more in a batch than there is room for.
  JAX_EP_DEVICE static int kept() { return min(NetworkMemory::get().found_size, kBatchRows); }
  JAX_EP_DEVICE static Found at(int index) { return {NetworkMemory::get().found[index]}; }
};

// Works through the sources below `sources` in batches, nearly always in one. `find(first, end)`
// keeps what those sources have, and returns false on a fault, as this does. If that is more than
// `most`, it is called again for fewer sources. Otherwise `work(first, end)` follows.
//
// It ends with no barrier, so a warp that runs out of work goes on at once.
template <class List, class Find, class Work>
JAX_EP_DEVICE bool for_each_batch(int sources, int most, Find find, Work work) {
  NetworkMemory& memory = NetworkMemory::get();
  JAX_EP_NO_UNROLL
  for (int first = 0, size = sources; first < sources;) {
    const int end = min(first + size, sources);
    Block::sync();  // Other warps may still be working on the last batch.
    if (Block::thread() == 0) memory.found_size = List::get().size = List::get().tasks_taken = 0;
    Block::sync();
    if (!find(first, end)) return false;
    Block::sync();
    if (__builtin_expect(memory.found_size > most && end - first > 1, false)) {
      size = (end - first) / 2;
    } else {
      work(first, end);
      first = end;
    }
  }
  return true;
}

// Sorts the batch into the list. `entry_of(found)` gives an entry. `peer_of(found)` is called for
// the first of each item, and gives its `peer`, or null if the item needs no work.
template <class List, class EntryOf, class PeerOf>
JAX_EP_DEVICE void list_batch(EntryOf entry_of, PeerOf peer_of) {
  List& list = List::get();
  const int count = Found::kept();
  block_for(count, [&](int index) {
    const Found own = Found::at(index);
    const auto entry = entry_of(own);
    // A batch is short, so each thread finds its place by counting.
    int place = 0, size = 0, place_in_item = 0;
    for (int other = 0; other < count; ++other) {
      const uint32_t key = Found::at(other).pair.key;
      const bool is_before = key < own.pair.key + (other < index);
      const bool shares_item = (key ^ own.pair.key) >> Found::kOrderBits == 0;
      place += is_before;
      size += shares_item;
      place_in_item += is_before & shares_item;
    }
    list.entries[place] = entry;
    std::byte* peer = place_in_item == 0 ? peer_of(own) : nullptr;
    if (!peer) return;
    list.items[Atomics::increment(&list.size) - 1] = {
        peer, {own.source(), own.unit()}, static_cast<int16_t>(place), static_cast<int16_t>(size)};
  });
  Block::sync();
}

}  // namespace jax_ep
