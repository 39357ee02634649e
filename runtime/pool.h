#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/stream.h"

namespace fsdp {

/// Which side can read an address.
enum class Space : uint8_t { kHost, kDevice };

/// Where a pool gets its memory.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual Space space() const = 0;
  /// Returns memory aligned to Pool::kAlignment, or null if there is none left.
  virtual std::byte* allocate(int64_t bytes) = 0;
  virtual void deallocate(std::byte* data, int64_t bytes) noexcept = 0;
};

/// A limit on what several pools take together. Thread-safe.
class Budget {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  int64_t limit() const { return limit_; }
  void set_limit(int64_t bytes) { limit_ = bytes; }
  bool allows(int64_t bytes) const { return bytes <= limit_ - taken_; }
  /// Returns false, and takes nothing, if the bytes would pass the limit.
  bool take(int64_t bytes);
  void give_back(int64_t bytes) { taken_ -= bytes; }

 private:
  std::atomic<int64_t> limit_ = kUnlimited;
  std::atomic<int64_t> taken_ = 0;
};

class Pool;

/// Memory on loan from a pool, which must outlive it. It goes back when destroyed, at once and without blocking.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block other) noexcept {
    swap(other);
    return *this;
  }
  ~Block();

  std::byte* data() const { return range_.data; }
  int64_t bytes() const { return range_.bytes; }

  /// Makes the next user of this memory wait for `last_use`. A fence is needed whenever that user may be on another
  /// stream.
  void fence(const Event& last_use);

 private:
  friend class Pool;

  struct Range {
    int64_t position = 0;  // Orders ranges by the age of their segment, then by address.
    std::byte* data = nullptr;
    int64_t bytes = 0;
    std::vector<Event> fences;  // There is at most one fence for each stream.
  };

  void swap(Block& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(range_, other.range_);
  }

  Pool* pool_ = nullptr;
  Range range_;
};

/// Which free ranges a request may be cut from.
enum class Fit : uint8_t {
  kAny,  // Memory that served large requests serves any smaller ones.
  /// The range is at most twice the request. Where a few sizes alternate, a small one then never splits a large one's
  /// range.
  kSimilar,
};

struct PoolStats {
  int64_t live_bytes = 0;
  int64_t peak_live_bytes = 0;
  int64_t reserved_bytes = 0;  // What the pool has taken from the allocator. It never falls.
  int64_t system_allocations = 0;
};

/// Lends out parts of the segments that it takes from an allocator and keeps for life. Thread-safe.
///
/// A request gets the first free range that fits, oldest segment first, and never asks whether fences have been
/// reached. So placement follows from the sequence of calls alone: memory use does not depend on timing, and a
/// repeated sequence lands where it did before and takes nothing new from the system.
class Pool {
 public:
  static constexpr int64_t kAlignment = 256;
  /// Smaller requests share a segment.
  static constexpr int64_t kMinSegmentBytes = int64_t{64} << 10;

  /// `explain` says what could not be had, for the message of OutOfMemory. `budget` must outlive the pool.
  Pool(std::shared_ptr<Allocator> allocator, std::function<std::string(int64_t bytes)> explain,
       Budget* budget = nullptr);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Returns uninitialised memory that work enqueued on `stream` from now on may use.
  Block allocate(int64_t bytes, Stream& stream, Fit fit = Fit::kAny);
  /// Allocates without growing the pool. The block is empty if no range is free.
  Block borrow(int64_t bytes, Stream& stream);
  /// Makes sure of one free range, so that requests for this much in all will take nothing from the allocator.
  void reserve(int64_t bytes);
  /// Permanently counts memory that lies elsewhere as this pool's. Throws OutOfMemory past the budget.
  void charge(int64_t bytes);

  /// Bounds reserved_bytes. A request that would pass the limit throws OutOfMemory.
  void set_limit(int64_t bytes);

  Space space() const { return allocator_->space(); }
  PoolStats stats() const;
  void reset_peak();

 private:
  friend class Block;
  using Ranges = std::map<int64_t, Block::Range>;

  Ranges::iterator first_free(int64_t bytes, int64_t most_bytes = Budget::kUnlimited);
  Ranges::iterator find_or_grow(int64_t bytes, Fit fit);
  Block cut(Ranges::iterator range, int64_t bytes);
  Ranges::iterator grow(int64_t bytes);
  void give_back(Block::Range range);
  void merge_with_next(Ranges::iterator range);

  std::shared_ptr<Allocator> allocator_;
  std::function<std::string(int64_t)> explain_;
  Budget* budget_;
  mutable std::mutex mutex_;
  std::vector<std::pair<std::byte*, int64_t>> segments_;
  Ranges free_;
  PoolStats stats_;
  int64_t limit_bytes_ = std::numeric_limits<int64_t>::max();
};

}  // namespace fsdp
