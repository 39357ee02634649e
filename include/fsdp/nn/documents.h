// Sequences that share a row of a batch, so that none needs padding:
//
//     const nn::Documents documents(context, lengths);   // The tokens are [1, the sum of the lengths].
//     const nn::RopeAngles angles = rope.angles(tokens, documents);
//     nn::attention(q, k, v, {.heads = 32, .documents = documents});
#pragma once

#include <span>
#include <vector>

#include "fsdp/nn/variable.h"

namespace fsdp::nn {

/// Says which tokens belong together. Attention stays within a document, and positions start again in each. It is a
/// cheap handle.
class Documents {
 public:
  /// Each row of the batch is one document.
  Documents() = default;
  /// The batch is one row, in which documents of these lengths lie end to end.
  Documents(Context& context, std::span<const int64_t> lengths);
  /// `ids` is int32, [batch, length], and each run of equal values is a document. This serves attention alone, and is
  /// slower on a GPU, since the host does not know the lengths.
  Documents(Variable ids) : ids_(std::move(ids)) {}  // NOLINT(google-explicit-constructor)

  bool defined() const { return ids_.defined(); }
  /// Returns each token's document, as int32 of the tokens' shape.
  const Variable& ids() const { return ids_; }
  /// Returns the lengths, or none if they were not given.
  std::span<const int64_t> lengths() const { return lengths_ ? *lengths_ : std::span<const int64_t>(); }

  // These throw unless the lengths were given.

  /// Returns each token's position within its document, as int32 of the tokens' shape.
  const Variable& positions() const;
  int64_t longest() const;

 private:
  void require_lengths() const;

  Variable ids_, positions_;
  std::shared_ptr<const std::vector<int64_t>> lengths_;
};

}  // namespace fsdp::nn
