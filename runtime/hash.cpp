#include "runtime/hash.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>

namespace fsdp {

static_assert(std::endian::native == std::endian::little, "keys and file formats are little-endian");

uint64_t derive_key(uint64_t key, std::string_view label) { return XXH64(label.data(), label.size(), key); }

uint64_t derive_key(uint64_t key, uint64_t index) { return XXH64(&index, sizeof index, key); }

std::string fingerprint(std::span<const std::byte> bytes) {
  constexpr size_t kPieces = 64;
  constexpr size_t kPieceBytes = 4096;
  const size_t piece_bytes = std::min(kPieceBytes, bytes.size());
  uint64_t hash = 0;
  for (size_t piece = 0; piece < kPieces; ++piece) {
    hash = XXH64(bytes.data() + (bytes.size() - piece_bytes) * piece / (kPieces - 1), piece_bytes, hash);
  }
  return fmt::format("{} bytes with hash {:08x}", bytes.size(), hash >> 32);
}

uint64_t checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace fsdp
