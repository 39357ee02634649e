#pragma once

#include <cstdint>
#include <vector>

namespace fsdp::data {

/// What one rank takes in one forward pass.
struct Batch {
  bool operator==(const Batch&) const = default;
  int64_t size() const { return std::ssize(samples); }

  std::vector<int64_t> samples;  // There may be none.
  int64_t position = 0;          // How many samples of the run come before the first, on all ranks together.
};

}  // namespace fsdp::data
