#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "collectives/signature.h"

namespace fsdp {

/// One end of a two-way connection between two ranks, for one thread at a time. Chunks arrive in order. Nothing blocks.
class Link {
 public:
  /// The chunks that may be on their way in each direction, at least.
  static constexpr int kSlots = 4;

  /// A slot holds this header and then the payload. Whoever agrees with the signature knows the size.
  struct alignas(64) Header {
    Signature signature;

    const std::byte* payload() const { return reinterpret_cast<const std::byte*>(this + 1); }
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Takes a copy of the chunk, or returns false if every slot is in use.
  virtual bool try_send(const Signature& signature, std::span<const std::byte> payload) = 0;
  /// Returns the oldest chunk, which stays in place until release(), or null.
  virtual const Header* try_receive() = 0;
  virtual void release() = 0;
  /// True if what was sent will arrive without another call from this end.
  virtual bool try_flush() = 0;

 protected:
  static constexpr int64_t slot_bytes(int64_t chunk_bytes) { return int64_t{sizeof(Header)} + chunk_bytes; }
  static void fill_slot(std::byte* slot, const Signature& signature, std::span<const std::byte> payload);
};

/// The largest power of two, up to `most_bytes`, with which the slots for `peers` peers fit `budget_bytes`. It is never
/// less than a page.
int64_t chunk_bytes_within(int64_t budget_bytes, int peers, int64_t most_bytes);

}  // namespace fsdp
