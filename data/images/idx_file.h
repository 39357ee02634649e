#pragma once

#include <vector>

#include "data/shared_bytes.h"

namespace fsdp::data {

/// An array of bytes in MNIST's format.
struct IdxFile {
  /// Maps or copies a plain file, and unpacks a gzipped one once it has proved to hold what its header promises.
  static IdxFile open(const Path& path);

  std::vector<int64_t> shape;  // It has one to four positive sizes.
  SharedBytes values;
};

}  // namespace fsdp::data
