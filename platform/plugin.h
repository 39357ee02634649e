// The CUDA back end is a module that is loaded only when it is used, so a CPU run needs none of CUDA's libraries.
#pragma once

#include <memory>

#include "platform/platform.h"

namespace fsdp {

/// A GPU, as its driver describes it at the moment.
struct GpuInfo {
  uint64_t identity = 0;  // Processes that use the same GPU get the same number.
  int64_t total_bytes = 0, free_bytes = 0;
  bool has_bf16 = false;
};

/// What the module exports, under the name kPluginSymbol. C++ types cross this boundary, so it must come from the same
/// release as its loader.
struct Plugin {
  const char* version;
  /// Throws, saying why, if this rank has no GPU that it can use.
  void (*require_gpu)(int local_rank);
  std::unique_ptr<Backend> (*open_backend)(const PlatformOptions& options);
  /// Connects the ranks' GPUs. Collective. `backend` is one that open_backend made.
  std::unique_ptr<Communicator> (*connect)(Backend& backend, Communicator& host, const PlatformOptions& options);
  /// How many GPUs this process sees, which may be none. Throws, saying why, if the driver cannot tell.
  int (*count_gpus)();
  /// Describes the GPU of this rank. Throws, saying why, if it has none.
  GpuInfo (*describe_gpu)(int local_rank);
};

inline constexpr const char* kPluginSymbol = "fsdp_plugin";

/// Loads the file that FSDP_CUDA_PLUGIN names, or else the installed libfsdp_cuda.so, for the life of the process.
/// Throws, saying why, if it cannot.
const Plugin& load_cuda_plugin();

}  // namespace fsdp
