#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace fsdp {

/// Says how far the download of a model has come.
struct DownloadProgress {
  std::string model;
  /// These count the files that were missing. The last report is the only one in which they are equal.
  int64_t bytes = 0, total_bytes = 0;
  /// The same in words, with the rate and the time that is left.
  std::string summary;
};

/// It is called about ten times a second, from any one thread at a time.
using DownloadListener = std::function<void(const DownloadProgress&)>;

}  // namespace fsdp
