// The cache that Hugging Face's libraries download into. This code only reads it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/file.h"

namespace fsdp {

/// Whether `name` has the form of a model's name on the Hub: NAME or OWNER/NAME.
bool is_hub_name(std::string_view name);

/// Where huggingface_hub would look, given this process's environment.
Path hub_cache_folder();

/// The folder with the files of the model's main branch, or nothing if no download of that has begun. Files may be
/// missing from it: each is fetched when it is first asked for, and linked there once it is whole.
std::optional<Path> find_snapshot(const Path& cache, std::string_view name);

/// The shell command that puts into the cache what training needs of the model, or completes it.
std::string download_command(std::string_view name);

}  // namespace fsdp
