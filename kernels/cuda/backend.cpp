#include "kernels/cuda/backend.h"

#include <array>

#include "kernels/call_work.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/convolver.h"
#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/run.h"
#include "kernels/cuda/workspace.h"
#include "runtime/check.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/nvtx.h"

namespace fsdp::kernels::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<CudaDevice> device, const Logger& log)
      : device_(std::move(device)), fused_attention_(make_fused_attention(log)), log_(log) {}

  Device& device() override { return *device_; }

  void launch(Stream& stream, const call::Any& call) override {
    const NvtxRange range(call::name_of(call));
    if (const auto* attention = std::get_if<call::Attention>(&call.arguments)) note_if_tiled(*attention);
    device_->activate();
    device_->pool(Use::kWorkspace).reserve(workspace_bytes(call));
    const Queue queue{*device_, stream, blas_, convolver_, fused_attention_.get()};
    std::visit([&](const auto& arguments) { run(queue, arguments); }, call.arguments);
  }

 private:
  /// The two common reasons, once. There is nothing to miss in fp32, which cuDNN does not fuse.
  void note_if_tiled(const call::Attention& attention) {
    const bool tiled = fused_attention_ == nullptr || attention.mask.probability > 0;
    if (!tiled || attention.qkv.dtype == DType::kFloat32 || std::exchange(noted_, true)) return;
    log_.info(fused_attention_ == nullptr
                  ? "attention runs tiled, which is slower, as this build has no cuDNN. The README says how to add it"
                  : "attention with dropout runs tiled, which is slower than cuDNN's. --dropout 0 avoids that");
  }

  std::unique_ptr<CudaDevice> device_;
  Blas blas_;
  Convolver convolver_;
  std::unique_ptr<FusedAttention> fused_attention_;
  Logger log_;
  bool noted_ = false;
};

}  // namespace

Queue::operator cudaStream_t() const { return native(stream); }

Block Queue::scratch(int64_t bytes) const {
  require(&stream == &device.compute(), "a kernel that takes workspace must run on the compute stream");
  return device.pool(Use::kWorkspace).allocate(bytes, stream);
}

void run(const Queue& queue, const call::Zero& c) {
  check(cudaMemsetAsync(c.data, 0, c.bytes, queue), "cudaMemsetAsync");
}

}  // namespace fsdp::kernels::cuda

std::unique_ptr<fsdp::Backend> fsdp::make_cuda_backend(std::unique_ptr<CudaDevice> device, const Logger& log) {
  using namespace kernels::cuda;
  device->activate();
  for (const auto preload :
       {preload_attention, preload_batch_norm, preload_distributions, preload_elementwise, preload_embedding,
        preload_layer_norm, preload_losses, preload_matmul, preload_optimizers, preload_pooling, preload_rms_norm,
        preload_rope, preload_sum_rows, preload_sums, preload_transpose}) {
    preload();
  }
  return std::make_unique<CudaBackend>(std::move(device), log);
}
