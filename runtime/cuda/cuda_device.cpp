#include "runtime/cuda/cuda_device.h"

#include "runtime/check.h"
#include "runtime/cuda/check.h"

namespace fsdp {
namespace {

/// Allocates the GPU's memory, or pinned host memory.
class CudaAllocator final : public Allocator {
 public:
  CudaAllocator(int ordinal, Space space) : ordinal_(ordinal), space_(space) {}

  Space space() const override { return space_; }

  std::byte* allocate(int64_t bytes) override {
    check(cudaSetDevice(ordinal_), "cudaSetDevice");
    void* data = nullptr;
    const bool pinned = space_ == Space::kHost;
    const cudaError_t status = pinned ? cudaHostAlloc(&data, bytes, cudaHostAllocDefault) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      discard(status);
      return nullptr;
    }
    check(status, pinned ? "cudaHostAlloc" : "cudaMalloc");
    return static_cast<std::byte*>(data);
  }

  void deallocate(std::byte* data, int64_t /*bytes*/) noexcept override {
    discard(cudaSetDevice(ordinal_));
    discard(space_ == Space::kHost ? cudaFreeHost(data) : cudaFree(data));
  }

 private:
  int ordinal_;
  Space space_;
};

}  // namespace

CudaDevice::CudaDevice(int ordinal, cudaStream_t borrowed)
    : Device(std::make_shared<CudaAllocator>(ordinal, Space::kDevice),
             std::make_shared<CudaAllocator>(ordinal, Space::kHost)),
      context_(std::make_shared<CudaContext>(ordinal)) {
  activate();
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  name_ = fmt::format("cuda:{} ({})", ordinal, static_cast<const char*>(properties.name));
  multiprocessors_ = properties.multiProcessorCount;
  compute_ = borrowed != nullptr ? std::make_unique<CudaStream>(context_, borrowed)
                                 : std::make_unique<CudaStream>(context_, CudaStream::Priority::kNormal);
}

std::unique_ptr<Stream> CudaDevice::make_stream() {
  return std::make_unique<CudaStream>(context_, CudaStream::Priority::kNormal);
}

void CudaDevice::upload(void* to, const void* from, int64_t bytes) {
  activate();
  uploader_.upload(*compute_, static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
}

std::unique_ptr<CudaDevice> make_cuda_device(int ordinal, cudaStream_t borrowed) {
  return std::make_unique<CudaDevice>(ordinal, borrowed);
}

cudaStream_t native(Stream& stream) {
  const auto* on_gpu = dynamic_cast<const CudaStream*>(&stream);
  if (on_gpu == nullptr) fail("work for a GPU was given a host stream. Take streams from the GPU's device");
  return on_gpu->handle();
}

}  // namespace fsdp
