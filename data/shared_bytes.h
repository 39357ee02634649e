#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace fsdp::data {

/// Bytes that nothing here changes, in a mapped file or on the heap. A cheap handle.
class SharedBytes {
 public:
  static constexpr int64_t kMostToCopy = int64_t{64} << 20;

  /// Opens a file that its owner may write to at any time. A small one is copied, and a larger one mapped and watched.
  static SharedBytes open(const Path& path, int64_t most_to_copy = kMostToCopy);
  explicit SharedBytes(const Mapping& file) : owner_(std::make_shared<Mapping>(file)), bytes_(file.bytes()) {}
  template <class Container>
  static SharedBytes adopt(Container values) {
    const auto owner = std::make_shared<const Container>(std::move(values));
    return {owner, std::as_bytes(std::span(*owner))};
  }

  bool is_watched() const { return watched_ != nullptr; }
  /// Throws if the bytes are those of a watched file that has been written to. Call it before and after reading them.
  void require_unchanged() const;

  size_t size() const { return bytes_.size(); }
  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), size()}; }
  /// The bytes must be aligned for T.
  template <class T>
  std::span<const T> values() const {
    return {reinterpret_cast<const T*>(bytes_.data()), size() / sizeof(T)};
  }

  SharedBytes slice(size_t first, size_t count = std::dynamic_extent) const {
    SharedBytes part = *this;
    part.bytes_ = bytes_.subspan(first, count);
    return part;
  }

 private:
  struct Watched;

  SharedBytes(std::shared_ptr<const void> owner, std::span<const std::byte> bytes)
      : owner_(std::move(owner)), bytes_(bytes) {}

  std::shared_ptr<const void> owner_;
  std::span<const std::byte> bytes_;
  std::shared_ptr<const Watched> watched_;
};

}  // namespace fsdp::data
