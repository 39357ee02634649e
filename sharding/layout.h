#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fsdp {

/// The part of one member that a rank owns.
struct Piece {
  /// Returns the part of this piece that lies among the `count` elements of the shard from `start` on, with its offset
  /// from there.
  Piece within(int64_t start, int64_t count) const;

  int64_t first = 0;   // The index of the piece's first element in the member.
  int64_t offset = 0;  // The index of that element in the rank's shard.
  int64_t numel = 0;
};

/// Members laid end to end in a flat buffer, which is cut into one equal shard for each rank.
///
/// Members and shards start at multiples of the alignment. A member's offset does not depend on the number of ranks,
/// and no shard's edge falls inside an aligned block, so sums over such blocks do not depend on it either.
class Layout {
 public:
  Layout(std::span<const int64_t> member_numels, int ranks, int64_t alignment);

  int members() const { return static_cast<int>(members_.size()); }
  int64_t offset(int member) const { return members_[member].offset; }
  int64_t numel(int member) const { return members_[member].numel; }

  int64_t shard_numel() const { return shard_numel_; }
  int64_t full_numel() const { return shard_numel_ * ranks_; }

  Piece piece(int member, int rank) const;

  /// The member that holds the element at `offset`, or the last one before it.
  int member_at(int64_t offset) const;

 private:
  struct Member {
    int64_t offset;
    int64_t numel;
  };

  std::vector<Member> members_;
  int ranks_;
  int64_t shard_numel_ = 0;
};

}  // namespace fsdp
