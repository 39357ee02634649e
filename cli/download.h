#pragma once

#include <atomic>

#include "fsdp/core/download.h"

namespace fsdp::cli {

/// Takes the last line of the terminal on standard error while a download goes on.
class ProgressBar {
 public:
  static bool can_be_shown();

  void draw(const DownloadProgress& progress);
  /// Makes way for a line of the log.
  void erase();

 private:
  std::atomic<bool> shown_ = false;
};

}  // namespace fsdp::cli
