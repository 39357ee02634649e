#include "platform/platform.h"

#include <optional>

#include "collectives/agreement.h"
#include "kernels/cpu/backend.h"
#include "platform/plugin.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

std::optional<std::string> problem_with_gpu(int local_rank) {
  try {
    load_cuda_plugin().require_gpu(local_rank);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

DeviceChoice choose_device(Communicator& host, const PlatformOptions& options) {
  if (options.device == DeviceChoice::kCpu) return DeviceChoice::kCpu;
  const auto problem = first_complaint(host, problem_with_gpu(options.local_rank), "whether there is a GPU");
  if (!problem) return DeviceChoice::kCuda;
  require(options.device == DeviceChoice::kAuto, "cannot compute on a GPU: {}. Use --device cpu to do without",
          problem->describe());
  options.communication.log.once().info(fmt::format("computing on the CPU: {}", problem->describe()));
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
