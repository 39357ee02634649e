// The names that people give to the parts of a data set.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "io/file.h"

namespace fsdp::data {

inline constexpr std::array<std::string_view, 2> kTrainingNames{"train", "training"};
/// Of several such parts, the earlier one here is the one to validate on.
inline constexpr std::array<std::string_view, 7> kHeldOutNames{"val",  "valid", "validation", "dev",
                                                               "eval", "test",  "testing"};

/// Throws, with the glob to give instead, if the files that a folder or a glob stands for belong to several splits.
void refuse_mixed_splits(const Path& given, std::span<const Path> files);

}  // namespace fsdp::data
