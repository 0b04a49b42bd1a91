// A fingerprint is a hash of a call's kind and sizes, by which ranks tell that they are in
// the same call. The process remembers what it has hashed, so that an error can say how two calls
// differ.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace jax_ep {

// The sizes on which the ranks must agree. The names must be string literals.
using Sizes = std::vector<std::pair<const char*, int64_t>>;

struct Description {
  const char* operation;
  Sizes sizes;
};

// A fingerprint shares one word with a step's number; see protocol/signals.h. Its lowest bits are
// zeros, which a kernel replaces by the serial number of the call's plan.
constexpr int kFingerprintBits = 48, kSerialBits = 16;
constexpr uint64_t kSerialMask = (1 << kSerialBits) - 1;

// A rank sends this in place of its call's fingerprint if the program's mesh differs from `init`'s.
constexpr uint64_t kWrongMeshFingerprint = 0;

uint64_t make_fingerprint(Description call);
// Makes the fingerprint of a call that has the sizes of two others.
uint64_t join_fingerprints(const char* operation, uint64_t first, uint64_t second);
// Looks up a fingerprint. The result's operation is empty if this process has made no such call.
Description describe_call(uint64_t fingerprint);

}  // namespace jax_ep
