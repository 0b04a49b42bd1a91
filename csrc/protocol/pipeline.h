// The order in which a channel takes the phases of its steps. tests/protocol/protocol.pml is a
// model of it.
//
// A step has three phases. A scatter step (dispatch) sends across the network, forwards to the
// node, and receives. A reduce step (combine) sends within the node, forwards across the network,
// and receives. Either way, a rank receives step n only after every rank has sent it.
//
// So signals also tell a sender when a slot is free again. A rank sends step n after it has
// received step n - lag - 2. Every rank has then sent that step, and has therefore received step
// n - 2 * lag - 4. A ring has 2 * lag + 4 slots, so that was the last use of step n's slot, on any
// rank and by any message.
#pragma once

#include "csrc/protocol/channel.h"

namespace jax_ep {

// Says which phases of the first step an earlier launch has already run.
struct PhasesDone {
  int sent = 0, forwarded = 0;
};

// Runs all phases of `steps` steps. It returns false as soon as `forward` or `receive` does, which
// means a fault.
template <class Send, class Forward, class Receive>
JAX_EP_DEVICE bool pipeline(const Channel& channel, int steps, PhasesDone done, Send send,
                            Forward forward, Receive receive) {
  const int lag = channel.spans_nodes();
  JAX_EP_NO_UNROLL
  for (int i = 0; i <= steps + lag; ++i) {
    if (i >= done.sent && i < steps) send(i);
    if (i - lag >= done.forwarded && i - lag < steps && !forward(i - lag)) return false;
    if (i > lag && !receive(i - lag - 1)) return false;
  }
  return true;
}

}  // namespace jax_ep
