// A float32 sum of one segment of several rows, in a warp's registers.
#pragma once

#include "csrc/cuda/formats.cuh"

namespace jax_ep::gpu {

template <class Segment>
struct Sum {
  static constexpr int N = Segment::N;

  float values[Segment::kDepth][N] = {};

  template <class Format, class Loaded>
  __device__ __forceinline__ void add(const Fragment<Format, Loaded>& term, float weight) {
#pragma unroll
    for (int d = 0; d < Segment::kDepth; ++d) {
      float wide[N];
      term.bits[d].widen(wide);
      for (int n = 0; n < N; ++n) values[d][n] += weight * wide[n];
    }
  }

  // Adds `other`, and empties it.
  __device__ __forceinline__ void take(Sum& other) {
    for (int d = 0; d < Segment::kDepth; ++d) {
      for (int n = 0; n < N; ++n) values[d][n] += other.values[d][n];
    }
    other = {};
  }

  template <class T>
  __device__ __forceinline__ void round_to() {
    Fragment<Floats<T>, Segment> rounded;
    for (int d = 0; d < Segment::kDepth; ++d) rounded.bits[d] = Floats<T>::cast(values[d]);
    rounded.keep_narrow();  // The casts then take two values each.
    for (int d = 0; d < Segment::kDepth; ++d) rounded.bits[d].widen(values[d]);
  }

  template <class Format>
  __device__ __forceinline__ void store(Format format, const Segment& segment,
                                        std::byte* row) const {
    segment.for_each([&](int d, Column column) { format.store(segment, row, column, values[d]); });
  }
};

}  // namespace jax_ep::gpu
