#include "fsdp/nn/documents.h"

#include <algorithm>

#include "runtime/check.h"

namespace fsdp::nn {

Documents::Documents(Context& context, std::span<const int64_t> lengths)
    : lengths_(std::make_shared<const std::vector<int64_t>>(lengths.begin(), lengths.end())) {
  require(!lengths.empty() && std::ranges::min(lengths) > 0,
          "Documents need at least one length, and each must be at least 1. Leave out the documents that are empty");
  std::vector<int32_t> ids, positions;
  for (int32_t id = 0; id < std::ssize(lengths); ++id) {
    for (int32_t position = 0; position < lengths[id]; ++position) positions.push_back(position);
    ids.resize(positions.size(), id);
  }
  const Shape shape{1, std::ssize(ids)};
  ids_ = {context, ids, shape};
  positions_ = {context, positions, shape};
}

void Documents::require_lengths() const {
  require(lengths_ != nullptr, "these Documents have no positions. Make them from their lengths");
}

const Variable& Documents::positions() const {
  require_lengths();
  return positions_;
}

int64_t Documents::longest() const {
  require_lengths();
  return std::ranges::max(*lengths_);
}

}  // namespace fsdp::nn
