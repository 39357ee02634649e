// The entry points of libfsdp_cuda.so.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "collectives/nccl/fold.h"
#include "collectives/nccl/nccl_communicator.h"
#include "collectives/nccl/staged_communicator.h"
#include "kernels/cuda/backend.h"
#include "platform/plugin.h"
#include "runtime/check.h"
#include "runtime/cuda/check.h"
#include "runtime/hash.h"

namespace fsdp {
namespace {

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  discard(status);
  if (status == cudaErrorInsufficientDriver) {
    int supported = 0;
    discard(cudaDriverGetVersion(&supported));
    require(supported > 0, "no NVIDIA driver is installed");
    fail(
        "the NVIDIA driver supports CUDA {}, but this build needs {} (update the driver, or build with an older "
        "toolkit)",
        version_text(supported), version_text(CUDART_VERSION));
  }
  if (status != cudaErrorNoDevice) check(status, "looking for GPUs");
  return count;
}

/// A launcher that shows each rank only its own GPU leaves a count of one.
int gpu_of(int local_rank) {
  const int count = count_gpus();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  require(count > 0, "no GPU is visible{}",
          visible != nullptr ? fmt::format(" with CUDA_VISIBLE_DEVICES='{}'", visible) : "");
  return local_rank % count;
}

void require_gpu(int local_rank) {
  check(cudaSetDevice(gpu_of(local_rank)), "cudaSetDevice");
  preload_fold();
}

GpuInfo describe_gpu(int local_rank) {
  constexpr int kFirstWithBf16 = 8;
  const int ordinal = gpu_of(local_rank);
  check(cudaSetDevice(ordinal), "cudaSetDevice");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "cudaMemGetInfo");
  return {.identity = derive_key(0, std::string_view(std::data(properties.uuid.bytes), sizeof properties.uuid.bytes)),
          .total_bytes = static_cast<int64_t>(total_bytes),
          .free_bytes = static_cast<int64_t>(free_bytes),
          .has_bf16 = properties.major >= kFirstWithBf16};
}

std::unique_ptr<Backend> open_backend(const PlatformOptions& options) {
  cudaStream_t borrowed = nullptr;
  if (options.stream)
    borrowed = *options.stream == nullptr ? cudaStreamLegacy : static_cast<cudaStream_t>(*options.stream);
  return make_cuda_backend(make_cuda_device(gpu_of(options.local_rank), borrowed), options.deterministic,
                           options.communication.log);
}

std::string host_identity() {
  if (const char* chosen = std::getenv("NCCL_HOSTID")) return chosen;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return name.data() + boot;
}

/// Applies NCCL's own test: two ranks share a GPU if they have the same host and the same PCI bus address.
bool ranks_share_a_gpu(const CudaDevice& device, Communicator& host) {
  std::array<char, 32> bus{};
  check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.ordinal()), "cudaDeviceGetPCIBusId");
  std::vector<int64_t> gpus(host.size(), static_cast<int64_t>(derive_key(0, host_identity() + '/' + bus.data())));
  const Tensor all = Tensor::borrow(gpus);
  host.all_gather(all, all.slice(host.rank(), 1), "which GPU each rank has").wait();
  std::ranges::sort(gpus);
  return std::ranges::adjacent_find(gpus) != gpus.end();
}

std::unique_ptr<Communicator> connect(Backend& backend, Communicator& host, const PlatformOptions& options) {
  auto& device = dynamic_cast<CudaDevice&>(backend.device());
  if (!ranks_share_a_gpu(device, host)) {
    return make_nccl_communicator(device, host, options.communication, options.deterministic);
  }
  options.communication.log.once().warn(
      "some ranks share a GPU, so tensors travel through host memory, which is slow. Start one rank for each GPU");
  return make_staged_communicator(device, host.duplicate());
}

}  // namespace
}  // namespace fsdp

extern "C" constinit const fsdp::Plugin fsdp_plugin{FSDP_VERSION,  fsdp::require_gpu, fsdp::open_backend,
                                                    fsdp::connect, fsdp::count_gpus,  fsdp::describe_gpu};
