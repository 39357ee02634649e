#include "platform/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>

namespace fsdp {
namespace {

void* open_driver() { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL); }

/// Returns nothing if the driver is missing or broken.
std::optional<int> count_gpus_by_driver() {
  constexpr int kSuccess = 0;     // CUDA_SUCCESS
  constexpr int kNoDevice = 100;  // CUDA_ERROR_NO_DEVICE
  void* driver = open_driver();
  if (driver == nullptr) return std::nullopt;
  const auto initialize = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  if (initialize == nullptr || get_count == nullptr) return std::nullopt;
  const int status = initialize(0);
  if (status == kNoDevice) return 0;
  int count = 0;
  if (status != kSuccess || get_count(&count) != kSuccess) return std::nullopt;
  return count;
}

/// The PCI bus would also list the GPUs that a container has not been given.
bool can_access_a_gpu_device_file() {
  constexpr int kMostGpus = 64;
  for (int gpu = 0; gpu < kMostGpus; ++gpu) {
    if (access(fmt::format("/dev/nvidia{}", gpu).c_str(), R_OK | W_OK) == 0) return true;
  }
  return false;
}

}  // namespace

bool has_nvidia_driver() { return open_driver() != nullptr; }

bool has_nvidia_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  const std::optional<int> count = count_gpus_by_driver();
  return count ? *count > 0 : can_access_a_gpu_device_file();
}

}  // namespace fsdp
