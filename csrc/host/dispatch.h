#pragma once

#include "csrc/dispatching.h"

namespace jax_ep::host {

void dispatch_part(const Group& group, const DispatchCall& call, Part part);

}  // namespace jax_ep::host
