// A segment is the part of a row that a warp holds in its registers at one time.
#pragma once

#include "csrc/cuda/warp.cuh"

namespace jax_ep::gpu {

// kPass marks data to be evicted from the L2 cache first, and kKeep caches it normally. Nearly all
// data is kPass, because it would otherwise push out the kernels' code and flags, which a small
// call would then have to fetch again.
enum class Cache { kPass, kKeep };

// Calls `use(cache)` with a value that is known when compiling. Otherwise each access in `use`
// would take a branch of its own.
template <class Use>
__device__ __forceinline__ void with_cache(Cache cache, Use use) {
  cache == Cache::kPass ? use(Cache::kPass) : use(Cache::kKeep);
}

template <class Word>
__device__ __forceinline__ Word load_word(const Word* word, Cache cache) {
  return cache == Cache::kPass ? __ldcs(word) : __ldcg(word);
}

template <class Word>
__device__ __forceinline__ void store_word(Word* word, Word value, Cache cache) {
  cache == Cache::kPass ? __stcs(word, value) : __stcg(word, value);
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

// N elements that one lane holds. It loads and stores them in the widest words that fit.
template <class T, int N>
struct Vector {
  using Word = typename WordOf<sizeof(T) * N>::Type;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);

  Word words[kWords];

  __device__ __forceinline__ void load(const T* from, Cache cache) {
    for (int w = 0; w < kWords; ++w)
      words[w] = load_word(reinterpret_cast<const Word*>(from) + w, cache);
  }

  __device__ __forceinline__ void store(T* to, Cache cache) const {
    for (int w = 0; w < kWords; ++w) store_word(reinterpret_cast<Word*>(to) + w, words[w], cache);
  }
};

// The first column of one of a lane's vectors. Its second part is known when compiling, so all the
// lane's vectors of a row can share one address register.
struct Column {
  int of_lane, of_vector;

  __device__ __forceinline__ operator int() const { return of_lane + of_vector; }
  __device__ __forceinline__ bool is_below(int width) const {
    return of_vector < opaque(width - of_lane);
  }
  template <class T>
  __device__ __forceinline__ T* in(T* row) const {
    return opaque(row + of_lane) + of_vector;
  }
};

// The columns that a warp takes at once: `kDepth` vectors of N elements for each lane. A ragged
// segment loads and stores single elements, so its rows need not consist of whole vectors.
template <int kN, int kDepthOf, bool kIsRagged = false>
struct Segment {
  static constexpr int N = kN, kDepth = kDepthOf, kWidth = kDepth * kWarp * N;
  static constexpr bool kRagged = kIsRagged;

  int first;  // The warp's first column.
  int width;  // The width of the whole tile.

  __device__ static int count(int width) { return (width + kWidth - 1) / kWidth; }
  __device__ Segment(int index, int width) : first(index * kWidth), width(width) {}

  __device__ __forceinline__ bool is_full() const { return first + kWidth <= width; }

  // Every lane calls `use(d, column)` for each of its vectors, even if the column is past the tile.
  template <class Use>
  __device__ __forceinline__ void for_each(Use use) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) use(d, Column{first + lane() * N, d * kWarp * N});
  }

  // Columns past the tile load as zeros.
  template <class T>
  __device__ __forceinline__ Vector<T, N> load(const T* row, Column column, Cache cache) const {
    if constexpr (kRagged) {
      T elements[N] = {};
      for (int n = 0; n < N; ++n) {
        if (column + n < width) elements[n] = column.in(row)[n];
      }
      return bit_cast<Vector<T, N>>(elements);
    } else {
      Vector<T, N> vector = {};
      const T* from = column.in(row);
      if (column.is_below(width)) vector.load(from, cache);
      return vector;
    }
  }

  template <class T>
  __device__ __forceinline__ void store(const Vector<T, N>& vector, T* row, Column column,
                                        Cache cache) const {
    if constexpr (kRagged) {
      T elements[N];
      std::memcpy(elements, &vector, sizeof(vector));
      for (int n = 0; n < N; ++n) {
        if (column + n < width) column.in(row)[n] = elements[n];
      }
    } else {
      T* to = column.in(row);
      if (column.is_below(width)) vector.store(to, cache);
    }
  }
};

// A segment that lies wholly within its tile, and so can load with no check of bounds.
template <class Segment>
struct FullSegment : Segment {
  template <class T>
  __device__ __forceinline__ Vector<T, Segment::N> load(const T* row, Column column,
                                                        Cache cache) const {
    Vector<T, Segment::N> vector;
    vector.load(column.in(row), cache);
    return vector;
  }
};

// Carries a type to a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

// Returns the widest access that is aligned for rows of `row_bytes` in all of `arrays`.
template <class... Arrays>
JAX_EP_HOST_DEVICE int access_bytes(int64_t row_bytes, Arrays... arrays) {
  const auto bits =
      static_cast<int>(((row_bytes | kVectorBytes) | ... | reinterpret_cast<uintptr_t>(arrays)));
  return bits & -bits;
}

}  // namespace jax_ep::gpu
