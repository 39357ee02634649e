#include "kernels/cuda/backend.h"

#include "generated/cuda_loaders.h"
#include "kernels/any_call.h"
#include "kernels/attention/cuda_router.h"
#include "kernels/convolution/cuda_convolver.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/run.h"
#include "runtime/check.h"
#include "runtime/cuda/nvtx.h"
#include "runtime/log_once.h"

namespace fsdp::kernels::cuda {
namespace {

KernelTable load_kernels(CudaDevice& device) {
  device.activate();
  KernelTable table;
  for (Loader* load : kLoaders) load(table);
  return table;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<CudaDevice> device, bool deterministic, const Logger& log)
      : device_(std::move(device)), kernels_(load_kernels(*device_)), attention_(deterministic, log), log_(log) {}

  Device& device() override { return *device_; }

  void launch(Stream& stream, const call::Any& call) override {
    const NvtxRange range(call.name());
    device_->activate();
    device_->pool(Use::kWorkspace).reserve(call.cuda_workspace());
    const Queue queue{*device_, stream, kernels_, blas_, convolver_, attention_, log_};
    kernels_.find(call.name())(queue, call.arguments());
  }

 private:
  std::unique_ptr<CudaDevice> device_;
  KernelTable kernels_;
  Blas blas_;
  Convolver convolver_;
  AttentionRouter attention_;
  LogOnce log_;
};

}  // namespace

Queue::operator cudaStream_t() const { return native(stream); }

Block Queue::scratch(int64_t bytes) const {
  require(&stream == &device.compute(), "a kernel that takes workspace must run on the compute stream");
  return device.pool(Use::kWorkspace).allocate(bytes, stream);
}

}  // namespace fsdp::kernels::cuda

std::unique_ptr<fsdp::Backend> fsdp::make_cuda_backend(std::unique_ptr<CudaDevice> device, bool deterministic,
                                                       const Logger& log) {
  return std::make_unique<kernels::cuda::CudaBackend>(std::move(device), deterministic, log);
}
