// The order in which the owner of a token adds its rows in a direct combine.
//
// It is the order of the usual combine: first the owner's own rows, then those of the other nodes
// with the farthest first, and then those of its neighbours. In another node, the forwarder's rows
// come before the rest. Each rank's rows are summed apart, as are each other node's, and a sum is
// rounded if it would have travelled. So both kinds of combine give the same bits, apart from the
// sign of a sum that underflows to zero.
#pragma once

#include "csrc/protocol/channel.h"

namespace jax_ep {

// One choice of one of this rank's tokens.
struct Term {
  const std::byte* row;  // It is null if no rank can have one.
  // Points to a byte that is 0 if the choice's rank has no row for it. For a row from another node,
  // the byte is its place in the message. It is null if the choice's rank is this one.
  const uint8_t* mark;
  float weight;
  bool is_last_of_its_rank, is_last_of_its_node;
  bool rank_sum_travels;  // It does not if that rank is the owner or its forwarder.
  bool is_remote;         // The row is from another node.
};

// A rank's key in the order. Ranks that can send no row share the owner's, which is the least.
class SortKey {
 public:
  JAX_EP_DEVICE SortKey(const Channel& channel, int rank) {
    const Topology& topology = channel.topology();
    if (rank < 0 || rank >= channel.layout().ranks || rank == topology.rank) return;
    const Route route = channel.route(rank);
    if (route.is_excluded()) return;
    const int distance = channel.spans_nodes() ? route.distance : 0;
    const bool forwards =
        distance > 0 && topology.link[topology.forwarder_links[distance]].rank == rank;
    number_ = (topology.nodes - distance) * kKeysOfANode + (forwards ? 0 : 1 + rank);
  }

  JAX_EP_DEVICE int number() const { return number_; }
  JAX_EP_DEVICE bool is_owner() const { return number_ == 0; }
  // Whether it is neither the owner nor one of its forwarders.
  JAX_EP_DEVICE bool pushes() const { return number_ % kKeysOfANode != 0; }
  JAX_EP_DEVICE bool shares_node_with(SortKey other) const {
    return number_ / kKeysOfANode == other.number_ / kKeysOfANode;
  }

 private:
  static constexpr unsigned kKeysOfANode = 2 * kMaxRanks;

  unsigned number_ = 0;
};

// Returns the place of choice `k` among its token's terms, and marks in `term` which sums end with
// it. `ranks` has the rank of each of the token's choices.
JAX_EP_DEVICE int place_term(const Channel& channel, const int32_t* ranks, int top_k, int k,
                             Term& term) {
  const SortKey key(channel, ranks[k]);
  int before = 0;
  term.is_last_of_its_rank = term.is_last_of_its_node = true;
  term.rank_sum_travels = key.pushes();
  JAX_EP_NO_UNROLL
  for (int other = 0; other < top_k; ++other) {
    const SortKey theirs(channel, ranks[other]);
    const bool has_same_rank = theirs.number() == key.number();
    const bool is_later = has_same_rank ? other > k : theirs.number() > key.number();
    before += !is_later && other != k;
    term.is_last_of_its_rank &= !(is_later && has_same_rank);
    term.is_last_of_its_node &= !(is_later && theirs.shares_node_with(key));
  }
  return before;
}

}  // namespace jax_ep
