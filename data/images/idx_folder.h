#pragma once

#include "data/images/image_set.h"

namespace fsdp::data {

enum class Split : uint8_t { kTraining, kTest };

/// Opens the images and labels of a folder with files named like MNIST's, or returns nothing if `split` has no such
/// files. Classes are named by their numbers.
std::optional<ImageSet> open_idx_folder(const Path& folder, Split split);

}  // namespace fsdp::data
