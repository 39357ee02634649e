// The cache that Hugging Face's libraries download into. This code says where things are in it.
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

/// Where `hf auth login` saves its token.
Path hub_token_file();

/// The folder in the cache that has a model's blobs, snapshots and refs. It need not exist.
Path repository_folder(std::string_view name);

/// The commit of the model's main branch, or nothing if no download of that has begun.
std::optional<std::string> cached_commit(std::string_view name);

/// The name of the model that `folder` is a snapshot of, in any cache, or else an empty string.
std::string name_of_snapshot(const Path& folder);

/// The shell command that puts into the cache what training needs of the model, or completes it.
std::string download_command(std::string_view name);

}  // namespace fsdp
