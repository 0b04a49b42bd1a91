// E4M3 with a float32 scale for each block of a row. The backends supply the casts.
#pragma once

#include "csrc/portable.h"

namespace jax_ep {

struct Fp8 {
  // Every block size divides this.
  static constexpr int kMostBlock = 256;

  int block;  // 0 in a call without FP8.
  bool pow2;

  // A row of `width` travels as its values and then its scales, each padded to whole vectors.
  JAX_EP_ANYWHERE static int scales_at(int width) { return round_up(width, kVectorBytes); }
  JAX_EP_ANYWHERE int scales_bytes(int width) const { return 4 * ceil_div(width, block); }

  // As integers, magnitudes keep their order and NaN is the greatest.
  JAX_EP_ANYWHERE static uint32_t magnitude(float value) {
    return bit_cast<uint32_t>(value) & 0x7fffffff;
  }

  // Of a block whose greatest `magnitude` is `amax`.
  JAX_EP_ANYWHERE float scale(uint32_t amax) const {
    constexpr uint32_t kExponent = 0x7f800000, kMantissa = 0x007fffff;
    const float exact = bit_cast<float>(greater(amax, magnitude(1e-4f))) / 448.0f;
    if (!pow2 || amax > kExponent) return exact;
    return bit_cast<float>((bit_cast<uint32_t>(exact) + kMantissa) & kExponent);
  }
};

}  // namespace jax_ep
