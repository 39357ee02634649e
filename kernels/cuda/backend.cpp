#include "kernels/cuda/backend.h"

#include <array>

#include "kernels/call_work.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/convolver.h"
#include "kernels/cuda/run.h"
#include "kernels/cuda/workspace.h"
#include "runtime/check.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/nvtx.h"

namespace fsdp::kernels::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<CudaDevice> device, bool deterministic, const Logger& log)
      : device_(std::move(device)), attention_(deterministic, log), staging_log_(log.once()) {}

  Device& device() override { return *device_; }

  void launch(Stream& stream, const call::Any& call) override {
    const NvtxRange range(call::name_of(call));
    if (const auto* matmul = std::get_if<call::Matmul>(&call.arguments)) note_if_staged(*matmul);
    device_->activate();
    device_->pool(Use::kWorkspace).reserve(workspace_bytes(call));
    const Queue queue{*device_, stream, blas_, convolver_, attention_};
    std::visit([&](const auto& arguments) { run(queue, arguments); }, call.arguments);
  }

 private:
  void note_if_staged(const call::Matmul& c) {
    if (!staged(c)) return;
    std::exchange(staging_log_, {})
        .info(fmt::format("a matmul of {} by {} and {} by {} goes through padded copies, which is slower. A vocabulary "
                          "and widths that "
                          "are multiples of 8 avoid that",
                          c.m, c.k, c.k, c.n));
  }

  std::unique_ptr<CudaDevice> device_;
  Blas blas_;
  Convolver convolver_;
  AttentionRouter attention_;
  Logger staging_log_;  // It is silent after its first line.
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

std::unique_ptr<fsdp::Backend> fsdp::make_cuda_backend(std::unique_ptr<CudaDevice> device, bool deterministic,
                                                       const Logger& log) {
  using namespace kernels::cuda;
  device->activate();
  for (const auto preload :
       {preload_attention, preload_batch_norm, preload_distributions, preload_elementwise, preload_embedding,
        preload_layer_norm, preload_losses, preload_matmul, preload_optimizers, preload_pooling, preload_rms_norm,
        preload_rope, preload_sum_rows, preload_sums, preload_transpose}) {
    preload();
  }
  return std::make_unique<CudaBackend>(std::move(device), deterministic, log);
}
