#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "runtime/cuda/cuda_stream.h"
#include "runtime/cuda/uploader.h"
#include "runtime/device.h"

namespace fsdp {

/// One GPU. Its methods, and those of its streams and events, leave it current on the calling thread.
class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, cudaStream_t borrowed);

  int ordinal() const override { return context_->ordinal(); }
  int multiprocessors() const { return multiprocessors_; }
  /// Makes the GPU current on this thread.
  void activate() const { context_->activate(); }
  const std::shared_ptr<CudaContext>& context() const { return context_; }

  std::string name() const override { return name_; }
  Stream& compute() override { return *compute_; }
  std::unique_ptr<Stream> make_stream() override;
  void upload(void* to, const void* from, int64_t bytes) override;

 private:
  std::shared_ptr<CudaContext> context_;
  std::string name_;
  int multiprocessors_;
  Uploader uploader_;  // The uploader outlives the stream, whose destructor waits for the uploads.
  std::unique_ptr<CudaStream> compute_;
};

/// The device computes on `borrowed` if that is given, and the stream must outlive the device. The default stream is
/// cudaStreamLegacy.
std::unique_ptr<CudaDevice> make_cuda_device(int ordinal, cudaStream_t borrowed = nullptr);

/// Returns the stream's CUDA handle. Throws if the stream is not a GPU's.
cudaStream_t native(Stream& stream);

}  // namespace fsdp
