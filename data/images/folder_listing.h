#pragma once

#include <vector>

#include "io/file.h"

namespace fsdp::data {

/// Lists a folder, in the order of the names' bytes. It leaves out what systems and tools put there by themselves:
/// names that start with a dot, Thumbs.db and the like.
std::vector<std::filesystem::directory_entry> list_folder(const Path& folder);

/// Returns true for a folder, and for a link to one.
bool is_folder(const std::filesystem::directory_entry& entry);

}  // namespace fsdp::data
