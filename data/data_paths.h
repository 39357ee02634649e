// What --data and --val-data name: files, folders and globs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "io/file.h"
#include "runtime/log.h"

namespace fsdp::data {

/// Returns the files that the paths stand for: in the order given, and within a folder or a glob in the order of their
/// names' bytes. It logs what it leaves out, and throws if a path has no file, has several splits, or repeats a file.
std::vector<std::string> find_data_files(std::span<const Path> paths, const Logger& log);

/// Throws if a folder or a glob among the training data takes in a file that is meant for validation.
void require_apart(std::span<const Path> training, std::span<const Path> validation);

/// Returns true if the name ends as those of records and tokens do, compressed or not.
bool has_data_extension(const Path& file);

}  // namespace fsdp::data
