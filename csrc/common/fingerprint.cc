#include "csrc/common/fingerprint.h"

#include <mutex>
#include <unordered_map>

namespace jax_ep {
namespace {

struct Known {
  std::mutex mutex;
  std::unordered_map<uint64_t, Description> calls;
};

// The table is never destroyed, because XLA's threads may outlive static destructors.
Known& known() {
  static auto* instance = new Known;
  return *instance;
}

}  // namespace

uint64_t make_fingerprint(Description call) {
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) {
    hash = (hash ^ (hash >> 29) ^ word) * 0x9e3779b97f4a7c15 + 1;
  };
  for (const char* letter = call.operation; *letter; ++letter) mix(*letter);
  for (const auto& size : call.sizes) mix(size.second);
  hash = hash >> (64 - kFingerprintBits) & ~kSerialMask;
  if (hash == kWrongMeshFingerprint) hash += kSerialMask + 1;
  const std::lock_guard lock(known().mutex);
  known().calls.try_emplace(hash, std::move(call));
  return hash;
}

uint64_t join_fingerprints(const char* operation, uint64_t first, uint64_t second) {
  Sizes sizes = describe_call(first).sizes;
  for (const auto& size : describe_call(second).sizes) sizes.push_back(size);
  return make_fingerprint({operation, std::move(sizes)});
}

Description describe_call(uint64_t fingerprint) {
  const std::lock_guard lock(known().mutex);
  const auto found = known().calls.find(fingerprint);
  return found == known().calls.end() ? Description{"", {}} : found->second;
}

}  // namespace jax_ep
