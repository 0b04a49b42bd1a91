// A stretch of a row in a warp's registers, and its loads and stores.
#pragma once

#include "csrc/cuda/block.cuh"

namespace jax_ep::gpu {

// What is touched once, or for the last time, should leave the L2 cache first: XLA's arrays, and an
// inbox that is being added up. The rest of a ring is about to be read by another rank.
enum class Memory { kOnce, kRing };

template <Memory kMemory, class Word>
__device__ __forceinline__ Word load_word(const Word* word) {
  return kMemory == Memory::kOnce ? __ldcs(word) : __ldcg(word);
}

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
    for (int w = 0; w < kWords; ++w)
      words[w] = load_word<kMemory>(reinterpret_cast<const Word*>(from) + w);
  }

  template <Memory kMemory>
  __device__ __forceinline__ void store(T* to) const {
    for (int w = 0; w < kWords; ++w) {
      Word* word = reinterpret_cast<Word*>(to) + w;
      kMemory == Memory::kOnce ? __stcs(word, words[w]) : __stcg(word, words[w]);
    }
  }
};

// The columns that a warp takes at once: `kDepth` vectors of N elements for each lane. If it is
// ragged, the rows need not be whole vectors, and are taken an element at a time.
template <int kN, int kDepthOf, bool kIsRagged = false>
struct Segment {
  static constexpr int N = kN, kDepth = kDepthOf, kWidth = kDepth * kWarp * N;
  static constexpr bool kRagged = kIsRagged;

  int first;  // The warp's first column.
  int width;  // Of the whole tile.

  __device__ static int count(int width) { return (width + kWidth - 1) / kWidth; }
  __device__ Segment(int index, int width) : first(index * kWidth), width(width) {}

  // Calls `use(d, column)` on the whole warp, so a lane's column may lie past the tile.
  template <class Use>
  __device__ __forceinline__ void for_each(Use use) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) use(d, first + (d * kWarp + lane()) * N);
  }

  // Zeros past the tile.
  template <Memory kMemory, class T>
  __device__ __forceinline__ Vector<T, N> load(const T* row, int column) const {
    if constexpr (kRagged) {
      T elements[N] = {};
      for (int n = 0; n < N; ++n) {
        if (column + n < width) elements[n] = row[column + n];
      }
      return bit_cast<Vector<T, N>>(elements);
    } else {
      Vector<T, N> vector = {};
      if (column < width) vector.template load<kMemory>(row + column);
      return vector;
    }
  }

  template <Memory kMemory, class T>
  __device__ __forceinline__ void store(const Vector<T, N>& vector, T* row, int column) const {
    if constexpr (kRagged) {
      T elements[N];
      std::memcpy(elements, &vector, sizeof(vector));
      for (int n = 0; n < N; ++n) {
        if (column + n < width) row[column + n] = elements[n];
      }
    } else {
      if (column < width) vector.template store<kMemory>(row + column);
    }
  }
};

// Carries a type to a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

// The widest access that rows of `row_bytes` in all of `arrays` allow.
template <class... Arrays>
__device__ __forceinline__ int access_bytes(int64_t row_bytes, Arrays... arrays) {
  const auto bits =
      static_cast<int>(((row_bytes | kVectorBytes) | ... | reinterpret_cast<uintptr_t>(arrays)));
  return bits & -bits;
}

}  // namespace jax_ep::gpu
