#include "kernels/cpu/backend.h"

#include <sched.h>

#include "generated/cpu_loaders.h"
#include "kernels/any_call.h"
#include "kernels/convolution/cpu.h"
#include "runtime/check.h"
#include "runtime/cpu_device.h"

namespace fsdp {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : context_{*device_, threads, &convolutions_, &kernels_} {
    for (kernels::cpu::Loader* load : kernels::cpu::kLoaders) load(kernels_);
  }

  Device& device() override { return *device_; }

  void launch(Stream& stream, const kernels::call::Any& call) override {
    device_->pool(Use::kWorkspace).reserve(call.cpu_workspace(context_));
    const auto kernel = kernels_.find(call.name());
    // The compute stream is inline, and going round it saves a copy of the arguments on the heap.
    if (&stream == &device_->compute()) return kernel(context_, call.arguments());
    stream.call([this, kernel, arguments = call.copy_arguments()] { kernel(context_, arguments.data()); });
  }

 private:
  std::unique_ptr<Device> device_ = make_cpu_device();
  kernels::cpu::ConvolutionPlans convolutions_;
  kernels::cpu::KernelTable kernels_;
  kernels::cpu::Context context_;
};

}  // namespace

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  require(threads >= 1, "the CPU needs at least 1 thread, not {}", threads);
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace fsdp
