// The parts of the product that are loaded only when they are used.
#pragma once

#include <filesystem>
#include <string_view>

namespace fsdp {

/// Where a module is installed: in ../lib/fsdp from the executable or the library that holds this code.
std::filesystem::path module_path(std::string_view file_name);

}  // namespace fsdp
