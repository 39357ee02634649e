#pragma once

#include <optional>
#include <string>

#include "data/containers/output.h"
#include "io/file.h"

namespace fsdp::data {

/// Returns "gzip", "zstd", "xz" or "bzip2" if the bytes start as such a stream does.
std::optional<std::string_view> find_compression(std::string_view bytes);

/// Returns the name that the contents of a compressed file would have: "a.csv" for "a.csv.gz".
Path without_compression_suffix(const Path& path);

/// Passes the contents of a compressed file to `write`, and stops early once it has passed `most_bytes` or more.
/// Throws if the file is cut short, fails a checksum or has other bytes after its end.
void unpack(std::string_view bytes, const std::string& name, const Writer& write, size_t most_bytes = SIZE_MAX);

}  // namespace fsdp::data
