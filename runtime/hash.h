#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fsdp {

/// Derives one random key from another and a label. The result is the same on every machine and in every release.
uint64_t derive_key(uint64_t key, std::string_view label);
uint64_t derive_key(uint64_t key, uint64_t index);

/// Tells copies of a file apart without reading it all: its size, and a hash of 64 pieces spread over it.
/// Checkpoints keep these, so the result never changes.
std::string fingerprint(std::span<const std::byte> bytes);

/// Returns XXH3's 64 bits, as `xxhsum -H3` prints them.
uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace fsdp
