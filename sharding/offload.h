#pragma once

#include <cstdint>
#include <string>

#include "fsdp/core/placement.h"
#include "runtime/log.h"

namespace fsdp {

struct OffloadOptions {
  Offload to = Offload::kNone;
  /// The folder for the files. By default it is the system's temporary folder.
  std::string folder;
  /// How many threads update shards on a GPU's host. By default there is one for each core that the process may use.
  int threads = 0;
  /// Files are read, updated and written in chunks of this many elements, which is a multiple of kernels::kSumBlock. It
  /// also sizes the chunks that a user's optimizer gets, with or without offload.
  int64_t chunk_numel = int64_t{1} << 18;
  /// Warnings about settings that will be slow go here.
  Logger log;
};

}  // namespace fsdp
