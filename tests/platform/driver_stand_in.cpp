// Stands in for libcuda.so.1: a driver for CUDA 11.4, which is too old, with as many GPUs as FSDP_TEST_DRIVER_GPUS
// says.
#include <cuda.h>

#include <cstdlib>
#include <string>

namespace {

int configured_gpus() {
  const char* count = std::getenv("FSDP_TEST_DRIVER_GPUS");
  return count != nullptr ? std::stoi(count) : 0;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return configured_gpus() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDeviceGetCount(int* count) {
  *count = configured_gpus();
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-identifier-naming): the parameter has its name in cuda.h.
CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = 11040;
  return CUDA_SUCCESS;
}
