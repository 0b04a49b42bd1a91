// A transport that sends nothing. The kernels for one node use it, and so need no network library.
#pragma once

#include "csrc/transport/transport.h"

namespace jax_ep {

JAX_EP_DEVICE bool Transport::is_available() { return false; }

JAX_EP_DEVICE bool Transport::put_with_signal(Control&, int, int, void*, const void*, int64_t,
                                              uint64_t*, uint64_t) {
  return false;
}

JAX_EP_DEVICE bool Transport::test_signal(uint64_t*, uint64_t) { return false; }

}  // namespace jax_ep
