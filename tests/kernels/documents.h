// Batches of tokens for the kernels that take positions within documents, and parts of such batches.
#pragma once

#include <numeric>

#include "tests/kernels/workbench.h"

namespace fsdp::test {

/// Rows that are each one document, or one row of documents end to end.
struct TokenLayout {
  static TokenLayout rows(int64_t batch, int64_t length) { return {batch, length, std::vector(batch, length), false}; }
  static TokenLayout packed(const std::vector<int64_t>& lengths) {
    return {1, std::reduce(lengths.begin(), lengths.end()), lengths, true};
  }

  Shape shape(int64_t width) const { return {batch, length, width}; }

  std::vector<int32_t> positions() const {
    std::vector<int32_t> all;
    for (const int64_t count : lengths) {
      for (int32_t position = 0; position < count; ++position) all.push_back(position);
    }
    return all;
  }
  /// Returns what a kernel is given, which for rows is nothing.
  Tensor given_positions(Workbench& bench) const { return is_packed ? bench.ids(positions()) : Tensor(); }

  int64_t batch, length;
  std::vector<int64_t> lengths;
  bool is_packed;
};

/// Returns `count` tokens from `first` on of each row.
inline Values select_tokens(const Values& all, const Shape& shape, int64_t first, int64_t count) {
  const int64_t kept = count * shape[2];
  return tabulate(shape[0] * kept, [&](int64_t i) { return all[(i / kept * shape[1] + first) * shape[2] + i % kept]; });
}

inline Tensor select_tokens(Workbench& bench, const Tensor& all, int64_t first, int64_t count) {
  return bench.tensor(select_tokens(bench.read(all), all.shape(), first, count), all.shape().with(1, count),
                      all.dtype());
}

}  // namespace fsdp::test
