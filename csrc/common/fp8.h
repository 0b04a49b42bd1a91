// E4M3 with a float32 scale for each block of a row. The backends supply the casts.
#pragma once

#include "csrc/common/portable.h"

namespace jax_ep {

struct Fp8 {
  // Every block size divides this.
  static constexpr int kMaxBlock = 256;
  static constexpr float kLargest = 448;
  // A block's largest magnitude is raised to one of these. The cotangents of a mean loss are far
  // below the first.
  static constexpr float kLeastOfValues = 1e-4f, kLeastOfCotangents = 1e-4f * 0x1p-48f;

  int block;  // 0 in a call without FP8.
  bool pow2;
  float least = kLeastOfValues;

  // A row of `width` travels as its values and then its scales, each padded to whole vectors.
  JAX_EP_HOST_DEVICE static int scales_at(int width) { return round_up(width, kVectorBytes); }
  JAX_EP_HOST_DEVICE int scales_bytes(int width) const { return 4 * ceil_div(width, block); }

  // Returns the bits of |value|. As integers these sort like the magnitudes, with NaN the largest.
  JAX_EP_HOST_DEVICE static uint32_t magnitude(float value) {
    return bit_cast<uint32_t>(value) & 0x7fffffff;
  }

  // Returns the scale of a block whose largest `magnitude` is `amax`. `by_largest(x)` must return
  // x / kLargest.
  template <class Divide>
  JAX_EP_DEVICE float scale(uint32_t amax, Divide by_largest) const {
    constexpr uint32_t kExponent = 0x7f800000, kMantissa = 0x007fffff;
    const uint32_t exact =
        bit_cast<uint32_t>(by_largest(bit_cast<float>(max(amax, magnitude(least)))));
    const uint32_t rounded = pow2 ? (exact + kMantissa) & kExponent : exact;
    return bit_cast<float>(amax < kExponent ? rounded : amax);
  }
  JAX_EP_DEVICE float scale(uint32_t amax) const {
    return scale(amax, [](float value) { return value / kLargest; });
  }
};

}  // namespace jax_ep
