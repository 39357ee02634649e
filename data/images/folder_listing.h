#pragma once

#include <vector>

#include "io/file.h"

namespace fsdp::data {

/// What a folder holds, in the order of the names' bytes. Left out is what systems and tools put there by themselves:
/// names that start with a dot, Thumbs.db and the like.
std::vector<std::filesystem::directory_entry> list_folder(const Path& folder);

/// Through a link too.
bool is_folder(const std::filesystem::directory_entry& entry);

}  // namespace fsdp::data
