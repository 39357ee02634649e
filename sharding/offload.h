#pragma once

#include <cstdint>
#include <string>

#include "runtime/log.h"

namespace fsdp {

/// Where shards, their gradients and the optimizer's state stay between uses. Off the device, the host updates them.
enum class Offload : uint8_t {
  kNone,
  kHost,  // Pinned host memory. On the CPU that is where they are anyway.
  kDisk,  // Files without a name, which no other job can see and which vanish however this one ends.
};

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
