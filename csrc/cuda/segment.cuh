// A stretch of a row in a warp's registers, and its loads and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "csrc/cuda/team.cuh"

namespace jax_ep::gpu {

// Vectors that a lane has in flight. That is 56 KB an SM, and about all that combine's registers
// hold beside its sums.
constexpr int kDepth = 7;

// XLA's arrays are touched once, and should leave the L2 cache first. A ring is about to be read by
// another rank. Neither is served from L1.
enum class Memory { kArray, kRing };

template <int kBytes>
struct WordOf {
  using Type = uint4;
};
template <>
struct WordOf<8> {
  using Type = uint2;
};
template <>
struct WordOf<4> {
  using Type = unsigned;
};
template <>
struct WordOf<2> {
  using Type = unsigned short;
};
template <>
struct WordOf<1> {
  using Type = unsigned char;
};

// N elements, which a lane moves with the widest accesses that they fill.
template <class T, int N>
struct Vector {
  using Word = typename WordOf<sizeof(T) * N>::Type;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);

  Word words[kWords];

  template <Memory kMemory>
  __device__ __forceinline__ void load(const T* from) {
    for (int w = 0; w < kWords; ++w) {
      const Word* word = reinterpret_cast<const Word*>(from) + w;
      words[w] = kMemory == Memory::kArray ? __ldcs(word) : __ldcg(word);
    }
  }

  template <Memory kMemory>
  __device__ __forceinline__ void store(T* to) const {
    for (int w = 0; w < kWords; ++w) {
      Word* word = reinterpret_cast<Word*>(to) + w;
      kMemory == Memory::kArray ? __stcs(word, words[w]) : __stcg(word, words[w]);
    }
  }

  __device__ __forceinline__ void widen(float (&values)[N]) const {
    T elements[N];
    std::memcpy(elements, words, sizeof(words));
    for (int n = 0; n < N; ++n) values[n] = static_cast<float>(elements[n]);
  }

  __device__ __forceinline__ void narrow(const float (&values)[N]) {
    T elements[N];
    for (int n = 0; n < N; ++n) elements[n] = static_cast<T>(values[n]);
    std::memcpy(words, elements, sizeof(words));
  }
};

// The columns that a warp takes at once: kDepth vectors of N elements for each lane.
template <int N>
struct Segment {
  static constexpr int kWidth = kDepth * kWarp * N;

  int first;  // This lane's first column.
  int width;  // Of the whole tile.

  __device__ static int count(int width) { return ceil_div(width, kWidth); }
  __device__ Segment(int index, int width) : first(index * kWidth + lane() * N), width(width) {}

  // Calls `use(d, column)` for each vector of this lane that is inside the tile.
  template <class Use>
  __device__ __forceinline__ void for_each(Use use) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * kWarp * N < width) use(d, first + d * kWarp * N);
    }
  }

  template <Memory kMemory, class T>
  __device__ __forceinline__ void load(Vector<T, N> (&vectors)[kDepth], const T* row) const {
    for_each([&](int d, int column) { vectors[d].template load<kMemory>(row + column); });
  }

  template <Memory kMemory, class T>
  __device__ __forceinline__ void store(const Vector<T, N> (&vectors)[kDepth], T* row) const {
    for_each([&](int d, int column) { vectors[d].template store<kMemory>(row + column); });
  }
};

}  // namespace jax_ep::gpu
