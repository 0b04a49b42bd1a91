// How a warp sums a segment of several rows in its registers.
#pragma once

#include "csrc/cuda/bulk_ring.cuh"
#include "csrc/cuda/formats.cuh"

namespace jax_ep::gpu {

// A lane has up to this many bytes of loads in flight.
constexpr int kTermBytes = 128;

// A float32 sum of one segment of several rows.
template <class Segment>
struct Sum {
  static constexpr int N = Segment::N;

  Segment segment;
  float values[Segment::kDepth][N] = {};

  __device__ Sum(int part, int width) : segment(part, width) {}

  // Adds `weight(j)` times the j-th row that `next()` gives, for j below `count`. It loads several
  // rows before it adds any.
  template <class Format, class Next, class Weight>
  __device__ __forceinline__ void add(Format format, int count, Next next, Weight weight) {
    using Term = Fragment<Format, Segment>;
    constexpr bool kFillsAStage = sizeof(Term) * kWarp == BulkRing::kStageBytes &&
                                  sizeof(Term) == Segment::kDepth * kVectorBytes;
    if constexpr (kFillsAStage && !Format::kIsFp8 && !Segment::kRagged) {
      if (BulkRing::is_there()) return add_through_ring<Term>(count, next, weight);
    }
    constexpr int kFit = max<int>(1, min<int>(4, kTermBytes / sizeof(Term)));
    constexpr int kTerms = Segment::kRagged || N == 1 ? 1 : kFit;
    JAX_EP_NO_UNROLL
    for (int first = 0; first < count; first += kTerms) {
      Term terms[kTerms] = {};
#pragma unroll
      for (int j = 0; j < kTerms; ++j) {
        if (first + j < count) terms[j].load(format, segment, next());
      }
#pragma unroll
      for (int j = 0; j < kTerms; ++j) {
        if (first + j < count) add(terms[j], weight(first + j));
      }
    }
  }

  template <class Term, class Next, class Weight>
  __device__ __forceinline__ void add_through_ring(int count, Next next, Weight weight) {
    constexpr int kElementBytes = kVectorBytes / N;
    const int bytes = min(segment.width - segment.first, Segment::kWidth) * kElementBytes;
    const auto from = [&] { return next() + segment.first * kElementBytes; };
    BulkRing::own().read(count, bytes, from, [&](int j, const uint4* copy) {
      Term term = {};
      segment.for_each([&](int d, int column) {
        if (column < segment.width) term.bits[d].vector.words[0] = copy[d * kWarp + lane()];
      });
      add(term, weight(j));
    });
  }

  template <class Term>
  __device__ __forceinline__ void add(const Term& term, float weight) {
    segment.for_each([&](int d, int) {
      float wide[N];
      term.bits[d].widen(wide);
      for (int n = 0; n < N; ++n) values[d][n] += weight * wide[n];
    });
  }

  template <class Format>
  __device__ __forceinline__ void add_row(Format format, const std::byte* row) {
    Fragment<Format, Segment> term;
    term.load(format, segment, row);
    add(term, 1.0f);
  }

  template <class T>
  __device__ __forceinline__ void round_to() {
    segment.for_each([&](int d, int) {
      for (float& value : values[d]) value = static_cast<float>(static_cast<T>(value));
    });
  }

  // Adds this sum to `total`, and starts again from zero.
  __device__ __forceinline__ void move_into(Sum& total) {
    segment.for_each([&](int d, int) {
      for (int n = 0; n < N; ++n) {
        total.values[d][n] += values[d][n];
        values[d][n] = 0;
      }
    });
  }

  template <class Format>
  __device__ __forceinline__ void store(Format format, std::byte* row) const {
    segment.for_each([&](int d, int column) { format.store(segment, row, column, values[d]); });
  }
};

}  // namespace jax_ep::gpu
