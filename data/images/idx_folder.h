#pragma once

#include "data/images/image_set.h"

namespace fsdp::data {

enum class Split : uint8_t { kTraining, kTest };

/// The images and labels of a folder with files named like MNIST's, or nothing if it has no such files for `split`.
/// Classes are named by their numbers.
std::optional<ImageSet> open_idx_folder(const Path& folder, Split split);

}  // namespace fsdp::data
