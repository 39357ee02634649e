#include "platform/platform.h"

#include <optional>

#include "collectives/agreement.h"
#include "kernels/cpu/backend.h"
#include "platform/driver.h"
#include "platform/plugin.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

struct GpuStatus {
  bool present = true;
  std::optional<std::string> problem;  // Why this rank cannot compute on a GPU.
};

GpuStatus try_gpu(int local_rank) {
  std::optional<int> count;
  try {
    const Plugin& plugin = load_cuda_plugin();
    count = plugin.count_gpus();
    plugin.require_gpu(local_rank);
    return {};
  } catch (const Error& error) {
    return {count ? *count > 0 : has_nvidia_gpu(), error.what()};
  }
}

}  // namespace

DeviceChoice choose_device(Communicator& host, const PlatformOptions& options) {
  if (options.device == DeviceChoice::kCpu) return DeviceChoice::kCpu;
  const GpuStatus gpu = try_gpu(options.local_rank);
  const auto problem = first_complaint(host, gpu.problem, "whether there is a GPU");
  if (!problem) return DeviceChoice::kCuda;
  require(options.device == DeviceChoice::kAuto, "cannot compute on a GPU: {}. Use --device cpu to do without",
          problem->describe());
  if (const auto broken = first_complaint(host, gpu.present ? gpu.problem : std::nullopt, "whether a GPU is broken")) {
    fail("there is an NVIDIA GPU, but it cannot be used: {}. Fix that, or use --device cpu to do without",
         broken->describe());
  }
  const Logger log = options.communication.log.once();
  if (problem->unanimous) {
    log.info(fmt::format("computing on the CPU: {}", problem->describe()));
  } else {
    log.warn(fmt::format("computing on the CPU, though some ranks have a GPU: {}", problem->describe()));
  }
  return DeviceChoice::kCpu;
}

Platform open_platform(Communicator& host, const PlatformOptions& options) {
  if (choose_device(host, options) == DeviceChoice::kCpu) return {make_cpu_backend(options.threads), host.duplicate()};
  const Plugin& plugin = load_cuda_plugin();
  Platform platform{plugin.open_backend(options)};
  platform.communicator = plugin.connect(*platform.backend, host, options);
  return platform;
}

}  // namespace fsdp
