#pragma once

#include <string>

#include "csrc/control.h"

namespace jax_ep {

inline constexpr char kClosedText[] =
    "this function was compiled for buffers that finalize() has freed, or for other devices; call "
    "init() with the mesh and sizes that it was compiled for, or compile it again";

// The fault in `control` as a sentence for the user, or nothing if there is none.
std::string fault_text(const Control& control);

}  // namespace jax_ep
