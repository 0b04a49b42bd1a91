// The inputs of every rank, and the plan that they must get, worked out with none of csrc/.
//
// Values are whole numbers so small that every product and sum is exact, even in FP8.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace driver {

struct Shape {
  int tokens, top_k, experts, capacity;
  int align = 1;
  bool batched = false;  // The capacity is then rounded up to whole slabs.
};

// What a number is for.
enum Salt { kIds, kToken, kRow, kWeight, kAddend, kNoise };

struct Choice {
  int source, token, k;
  int expert;     // Not always a valid one.
  int rank, row;  // Where it goes, or -1.
};

class Model {
 public:
  // Nothing comes from the rank `absent`.
  Model(const Shape& shape, int ranks, int absent, int seed)
      : shape(shape), local_experts((shape.experts + ranks - 1) / ranks), seed_(seed) {
    const int unit = shape.batched ? local_experts * shape.align : 1;
    this->shape.capacity = (shape.capacity + unit - 1) / unit * unit;
    for (int i = 0; i < ranks * shape.tokens * shape.top_k; ++i) {
      const int source = i / shape.top_k / shape.tokens;
      const int id = source == absent ? -1 : random(kIds, i) % (shape.experts + 2) - 1;
      const int rank = id >= 0 && id < shape.experts ? id / local_experts : -1;
      choices.push_back({source, i / shape.top_k % shape.tokens, i % shape.top_k, id, rank, -1});
    }
    for (int rank = 0; rank < ranks; ++rank) place(rank);
  }

  int random(Salt salt, int64_t a, int64_t b = 0, int64_t c = 0) const {
    uint64_t hash = seed_ * 8 + salt;
    for (const uint64_t word : {a, b, c})
      hash = (hash + word + 1) * 0x9e3779b97f4a7c15, hash ^= hash >> 31;
    return hash >> 33;
  }
  float value(Salt salt, int rank, int row, int column) const {
    return random(salt, rank, row, column) % 5 - 2;
  }
  float weight(int rank, int token, int k) const { return 1 + random(kWeight, rank, token, k) % 2; }

  Shape shape;
  const int local_experts;
  std::vector<Choice> choices;           // [R, T, K]
  std::vector<std::vector<int>> counts;  // [R, L]

 private:
  void place(int rank) {
    std::vector<std::vector<Choice*>> groups(local_experts);
    for (Choice& choice : choices) {
      if (choice.rank == rank) groups[choice.expert % local_experts].push_back(&choice);
    }
    // The groups take blocks of rows in turn, for as long as they want and there are any.
    const size_t slab = shape.capacity / (shape.batched ? local_experts : 1);
    std::vector<size_t> rows(local_experts);
    int room = shape.capacity;
    for (size_t level = 0; level < slab; level += shape.align) {
      for (int l = 0; l < local_experts && room >= shape.align; ++l) {
        if (groups[l].size() > level) rows[l] += shape.align, room -= shape.align;
      }
    }
    std::vector<int>& kept = counts.emplace_back();
    for (int l = 0, start = 0; l < local_experts; ++l) {
      kept.push_back(std::min(rows[l], groups[l].size()));
      for (int i = 0; i < kept[l]; ++i) groups[l][i]->row = start + i;
      start += shape.batched ? slab : rows[l];
    }
  }

  const int seed_;
};

}  // namespace driver
