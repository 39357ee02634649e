// The files of the token cache, which any number of jobs use at once.
//
// An entry appears whole or not at all, and ends with a checksum. Whoever maps one holds a shared lock on it, which
// keeps it from being evicted: on a network file system, its readers would lose it.
#pragma once

#include <optional>

#include "data/shared_bytes.h"

namespace fsdp::data {

inline constexpr int64_t kDefaultCacheBytes = int64_t{50} << 30;
/// An entry holds tokens, or for as long as it is being tokenized, a file's converted text.
inline constexpr std::string_view kTokensExtension = ".tokens", kConvertedExtension = ".converted";

/// Returns a folder in $FSDP_CACHE, or else in the user's cache. The path is empty if the environment names neither.
Path default_cache_folder();
/// Returns the size in $FSDP_CACHE_LIMIT, or else kDefaultCacheBytes.
int64_t default_cache_limit();

/// Maps an entry and marks it as used. Returns nothing if it is missing or damaged.
std::optional<SharedBytes> open_entry(const Path& path);

/// An entry under a name of its own, which is removed unless it is committed.
class Draft {
 public:
  explicit Draft(const Path& entry);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const File& file() const { return file_; }
  /// Gives the draft the entry's name. The entry is not evicted while this object lives.
  void commit();

 private:
  Path entry_;
  File file_;
  std::optional<SharedBytes> rival_;  // Another job made this entry first.
};

/// Removes an entry unless some job has it mapped. Returns true if it did.
bool remove_unless_used(const Path& entry);

/// Removes what killed jobs left behind, and then the least recently used entries until the rest fit `limit_bytes` or
/// are all in use. Returns the size of the rest.
int64_t trim_cache(const Path& folder, int64_t limit_bytes);

}  // namespace fsdp::data
