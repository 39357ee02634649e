#include "runtime/pool.h"

#include <algorithm>

#include "fsdp/core/error.h"
#include "runtime/arithmetic.h"

namespace fsdp {

bool Budget::take(int64_t bytes) {
  for (int64_t taken = taken_; bytes <= limit_ - taken;) {
    if (taken_.compare_exchange_weak(taken, taken + bytes)) return true;
  }
  return false;
}

Block::~Block() {
  if (pool_ != nullptr) pool_->give_back(std::move(range_));
}

void Block::fence(const Event& last_use) { add_latest(range_.fences, last_use); }

Pool::Pool(std::shared_ptr<Allocator> allocator, std::function<std::string(int64_t)> explain, Budget* budget)
    : allocator_(std::move(allocator)), explain_(std::move(explain)), budget_(budget) {}

Pool::~Pool() {
  for (const auto& [data, bytes] : segments_) allocator_->deallocate(data, bytes);
}

Block Pool::allocate(int64_t bytes, Stream& stream, Fit fit) {
  if (bytes == 0) return {};
  std::unique_lock lock(mutex_);
  Block block = cut(find_or_grow(round_up(bytes, kAlignment), fit), bytes);
  lock.unlock();
  if (block.bytes() == 0) throw OutOfMemory(explain_(bytes));
  // The block keeps its fences: if it goes back unused, they still guard the memory.
  for (const Event& fence : block.range_.fences) stream.wait(fence);
  return block;
}

Block Pool::borrow(int64_t bytes, Stream& stream) {
  if (bytes == 0) return {};
  std::unique_lock lock(mutex_);
  Block block = cut(first_free(bytes), bytes);
  lock.unlock();
  for (const Event& fence : block.range_.fences) stream.wait(fence);
  return block;
}

void Pool::reserve(int64_t bytes) {
  if (bytes == 0) return;
  std::unique_lock lock(mutex_);
  if (find_or_grow(round_up(bytes, kAlignment), Fit::kAny) != free_.end()) return;
  lock.unlock();
  throw OutOfMemory(explain_(bytes));
}

void Pool::charge(int64_t bytes) {
  if (budget_ != nullptr && !budget_->take(bytes)) throw OutOfMemory(explain_(bytes));
  const std::scoped_lock lock(mutex_);
  stats_.reserved_bytes += bytes;
  stats_.live_bytes += bytes;
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
}

Pool::Ranges::iterator Pool::first_free(int64_t bytes, int64_t most_bytes) {
  return std::ranges::find_if(
      free_, [&](const auto& each) { return each.second.bytes >= bytes && each.second.bytes <= most_bytes; });
}

Pool::Ranges::iterator Pool::find_or_grow(int64_t bytes, Fit fit) {
  auto found = fit == Fit::kAny ? first_free(bytes) : first_free(bytes, std::max(2 * bytes, kMinSegmentBytes));
  if (found == free_.end()) found = grow(bytes);
  return found != free_.end() ? found : first_free(bytes);  // A poor fit is better than none.
}

/// Cuts a block from the start of a free range. The block is empty if `range` is the end of the list.
Block Pool::cut(Ranges::iterator range, int64_t bytes) {
  Block block;
  if (range == free_.end()) return block;
  bytes = round_up(bytes, kAlignment);
  auto node = free_.extract(range);
  Block::Range& rest = node.mapped();
  block.range_ = {rest.position, rest.data, bytes, rest.fences};
  block.pool_ = this;
  if (rest.bytes > bytes) {
    node.key() = rest.position += bytes;
    rest.data += bytes;
    rest.bytes -= bytes;
    free_.insert(std::move(node));
  }
  stats_.live_bytes += bytes;
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
  return block;
}

Pool::Ranges::iterator Pool::grow(int64_t bytes) {
  const int64_t room = limit_bytes_ - stats_.reserved_bytes;
  if (bytes > room) return free_.end();
  if (room >= kMinSegmentBytes) bytes = std::max(bytes, kMinSegmentBytes);
  if (budget_ != nullptr && !budget_->take(bytes)) return free_.end();
  std::byte* data = allocator_->allocate(bytes);
  if (data == nullptr) {
    if (budget_ != nullptr) budget_->give_back(bytes);
    return free_.end();
  }
  segments_.emplace_back(data, bytes);
  // One spare position between segments keeps their ranges from merging.
  const int64_t position = stats_.reserved_bytes + stats_.system_allocations;
  stats_.reserved_bytes += bytes;
  ++stats_.system_allocations;
  return free_.emplace(position, Block::Range{position, data, bytes, {}}).first;
}

void Pool::give_back(Block::Range range) {
  const std::scoped_lock lock(mutex_);
  stats_.live_bytes -= range.bytes;
  const int64_t position = range.position;
  const auto added = free_.emplace(position, std::move(range)).first;
  merge_with_next(added);
  if (added != free_.begin()) merge_with_next(std::prev(added));
}

void Pool::merge_with_next(Ranges::iterator range) {
  const auto next = std::next(range);
  if (next == free_.end() || range->first + range->second.bytes != next->first) return;
  range->second.bytes += next->second.bytes;
  for (const Event& fence : next->second.fences) add_latest(range->second.fences, fence);
  free_.erase(next);
}

void Pool::set_limit(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  limit_bytes_ = bytes;
}

void Pool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_live_bytes = stats_.live_bytes;
}

PoolStats Pool::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

}  // namespace fsdp
