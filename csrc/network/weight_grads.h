// Takes the gradients of combine's weights home across nodes, in a launch after their dispatch.
//
// It has the three phases of a combine, but moves pairs of a choice and a number, and adds nothing.
#pragma once

#include "csrc/network/batches.h"
#include "csrc/network/call.h"
#include "csrc/network/mail.h"
#include "csrc/network/places.h"

namespace jax_ep {

class WeightGradReturn {
 public:
  JAX_EP_DEVICE WeightGradReturn(const Comm& comm, int block, const DispatchCall& call)
      : call_(call),
        network_(comm, block, call.fingerprint, call.strips, call.routing.tokens, call.weight_grads,
                 &call.routing) {}

  // Returns false on a fault, after which `fill_with_nan` must run.
  JAX_EP_DEVICE bool run() {
    const auto send = [&](const Strip& strip) {
      push(strip);
      return forward(strip);
    };
    return network_.run([] { return true; }, send,
                        [&](const Strip& strip) { return receive(strip); });
  }

 private:
  // Within a node, a pair's key has the forwarder's source above the strip's choice.
  static constexpr uint32_t kChoices = kPiece * kMaxTopK;

  JAX_EP_DEVICE void push(const Strip& strip) const {
    const Channel& channel = strip.channel;
    const Mail mail(strip);
    mail.open();
    Block::sync();
    for_each_row(
        call_.routing, strip, 0, channel.layout().ranks,
        [&](int rank) { return channel.route(rank).is_excluded() ? -1 : rank; },
        [&](int rank, int i, int k, int row) {
          const Route route = channel.route(rank);
          const uint32_t key = route.source_index * kChoices + i * call_.routing.top_k + k;
          mail.send(channel.topology().seats[route.via],
                    {key, bit_cast<uint32_t>(call_.row_values[row])});
        });
    Block::sync();
  }

  JAX_EP_DEVICE bool forward(const Strip& strip) const {
    const uint32_t sources = strip.channel.topology().sources;
    const auto is_filled = [&](int link) { return strip.leads_to_source(link); };
    // Calls `use(places, pair, its index among those for the same source)`. The places' `count`
    // counts the pairs, and `mask` then holds how many have room.
    const auto for_each_pair = [&](auto use) {
      Mail(strip).for_each([&](int, Pair pair) {
        if (pair.key / kChoices >= sources) return;
        Places& places = PlaceTable::places()[pair.key / kChoices];
        use(places, pair, static_cast<uint32_t>(Atomics::increment(&places.count) - 1));
      });
    };
    PlaceTable(strip).clear(sources);
    Mail(strip).close();
    if (!wait_for_node(strip.channel, strip.number)) return false;
    for_each_pair([](const Places&, Pair, uint32_t) {});
    Block::sync();
    PlaceTable(strip).reserve(0, sources, is_filled);
    Block::sync();
    for_each_pair([](const Places& places, Pair pair, uint32_t index) {
      if (index >= places.mask) return;
      reinterpret_cast<Pair*>(places.rows)[index] = {pair.key % kChoices, pair.value};
    });
    return post_messages(strip, is_filled);
  }

  JAX_EP_DEVICE bool receive(const Strip& strip) const {
    const Topology& topology = strip.channel.topology();
    float* weight_grads = call_.weight_grads + strip.tile.first * call_.routing.top_k;
    // No pair comes for a choice that has no row.
    block_for(strip.units(), [&](int choice) { weight_grads[choice] = 0; });
    if (!wait_for_messages(strip, /*announces=*/false)) return false;
    PlaceTable(strip).load_from_forwarders();
    Block::sync();
    block_for_lists(
        topology.nodes, [](int node) { return PlaceTable::places()[node].mask; },
        [&](int node, int i) {
          const Pair pair = reinterpret_cast<const Pair*>(PlaceTable::places()[node].rows)[i];
          if (pair.key < unsigned(strip.units()))
            weight_grads[pair.key] = bit_cast<float>(pair.value);
        });
    return true;
  }

  const DispatchCall& call_;
  NetworkCall network_;
};

}  // namespace jax_ep
