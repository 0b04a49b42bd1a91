// The inputs of the emulated calls, and the checks of their results. The experts are the identity.
// The values are small, so that without FP8 every product and sum is exact.
#pragma once

#include "benchmarks/emulator/device.h"

namespace emulator {

// A choice of any rank.
struct Choice {
  int32_t rank;  // The real rank that stands for its source.
  int32_t index;
};

// `salt` changes the tokens from call to call, so that stale bytes cannot pass for right ones.
struct Values {
  int salt, hidden, top_k;

  JAX_EP_HOST_DEVICE float token(int rank, int index, int column) const {
    uint32_t hash = (salt * 64 + rank) * 0x9e3779b1u + index * 0x85ebca77u + column * 0xc2b2ae3du;
    hash = (hash ^ hash >> 15) * 0x2c1b3c6du;
    return static_cast<int>(hash >> 29) - 3;
  }
  JAX_EP_HOST_DEVICE float token(Choice choice, int column) const {
    return token(choice.rank, choice.index / top_k, column);
  }
  JAX_EP_HOST_DEVICE static float weight(Choice choice) {
    return (1 + (choice.rank * 7 + choice.index * 5 + choice.index / 3) % 3) / 4.0f;
  }
};

JAX_EP_HOST_DEVICE float from_bfloat16(uint16_t bits) {
  return bit_cast<float>(uint32_t{bits} << 16);
}

// It needs a normal value or zero.
JAX_EP_HOST_DEVICE float from_e4m3(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7f ? ((bits & 0x7f) + (120 << 3)) << 20 : 0;
  return bit_cast<float>(uint32_t{bits & 0x80u} << 24 | magnitude);
}

// One rounding to FP8 changes a value by at most this share of it.
constexpr float kFp8Error = 1.0f / 16;
constexpr int kFp8Block = 128;

// Sets `*is_wrong` unless the two are within that share of the second.
JAX_EP_HOST_DEVICE void expect(int32_t* is_wrong, float found, float wanted, float error) {
  const float slack = error * (wanted < 0 ? -wanted : wanted);
  if (!(found >= wanted - slack && found <= wanted + slack)) *is_wrong = 1;
}

inline void fill_tokens(Values values, int rank, int tokens, uint16_t* x) {
  device::for_each(
      tokens, values.hidden, EMULATOR_LAMBDA(int64_t token, int h) {
        x[token * values.hidden + h] = bit_cast<uint32_t>(values.token(rank, token, h)) >> 16;
      });
}

// Compares the rows with the tokens of `choices`, times their weights if `is_weighted`.
inline void check_rows(Values values, const Choice* choices, int count, const uint16_t* rows,
                       bool is_weighted, float error, int32_t* is_wrong) {
  device::for_each(
      count, values.hidden, EMULATOR_LAMBDA(int64_t row, int h) {
        const float weight = is_weighted ? values.weight(choices[row]) : 1;
        expect(is_wrong, from_bfloat16(rows[row * values.hidden + h]),
               weight * values.token(choices[row], h), error);
      });
}

inline void check_quantized_rows(Values values, const Choice* choices, int count,
                                 const uint8_t* rows, const float* scales, int32_t* is_wrong) {
  device::for_each(
      count, values.hidden, EMULATOR_LAMBDA(int64_t row, int h) {
        const float scale = scales[row * ceil_div(values.hidden, kFp8Block) + h / kFp8Block];
        expect(is_wrong, from_e4m3(rows[row * values.hidden + h]) * scale,
               values.token(choices[row], h), kFp8Error);
      });
}

inline void check_sums(Values values, int rank, int tokens, const uint16_t* y, float error,
                       int32_t* is_wrong) {
  device::for_each(
      tokens, values.hidden, EMULATOR_LAMBDA(int64_t token, int h) {
        float weight = 0;
        for (int k = 0; k < values.top_k; ++k)
          weight += values.weight({rank, int(token) * values.top_k + k});
        expect(is_wrong, from_bfloat16(y[token * values.hidden + h]),
               weight * values.token(rank, token, h), error);
      });
}

// The experts' output is the token itself, so each gradient is the token's squared length.
inline void check_weight_grads(Values values, int rank, int tokens, const float* weight_grads,
                               float error, int32_t* is_wrong) {
  device::for_each(
      tokens, values.top_k, EMULATOR_LAMBDA(int token, int k) {
        float wanted = 0;
        for (int h = 0; h < values.hidden; ++h) {
          wanted += values.token(rank, token, h) * values.token(rank, token, h);
        }
        expect(is_wrong, weight_grads[token * values.top_k + k], wanted, error);
      });
}

// Overwrites a result, so that the next call has to write it again.
inline void spoil(void* data, int rows, int row_bytes) {
  device::for_each(
      rows, row_bytes / 4, EMULATOR_LAMBDA(int64_t row, int word) {
        static_cast<uint32_t*>(data)[row * (row_bytes / 4) + word] = kNanBits;
      });
}

}  // namespace emulator
