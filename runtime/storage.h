#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "runtime/pool.h"

namespace fsdp {

/// A fixed number of bytes whose address may change, or be absent for a while. Tensors hold the storage and never
/// the address, so a tensor saved in forward is valid again once its unit has been gathered for backward.
class Storage {
 public:
  /// A new storage is unbound. `describe` names what lies at an offset, for the error that reading it then gives.
  Storage(Space space, int64_t bytes, std::function<std::string(int64_t offset_bytes)> describe = {})
      : space_(space), bytes_(bytes), describe_(std::move(describe)) {}

  Space space() const { return space_; }
  int64_t bytes() const { return bytes_; }
  bool bound() const { return bound_; }
  bool owns_memory() const { return block_.data() != nullptr; }

  void bind(Block block);
  /// Binds to memory that someone else keeps alive.
  void borrow(std::byte* data);
  /// Returns the block that was bound, or an empty one.
  Block unbind();

  /// Throws if the storage is unbound.
  std::byte* address(int64_t offset_bytes) const {
    if (!bound_) fail_unbound(offset_bytes);
    return data_ + offset_bytes;
  }

 private:
  [[noreturn]] void fail_unbound(int64_t offset_bytes) const;

  Space space_;
  int64_t bytes_;
  bool bound_ = false;
  std::byte* data_ = nullptr;
  Block block_;
  std::function<std::string(int64_t)> describe_;
};

}  // namespace fsdp
