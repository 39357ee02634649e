#include "tests/kernels/workspace_watch.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "kernels/call_work.h"
#include "kernels/cpu/convolution.h"
#include "kernels/cpu/workspace.h"
#include "kernels/cuda/workspace.h"

namespace fsdp::test {
namespace {

class WorkspaceWatch final : public Backend {
 public:
  WorkspaceWatch(std::unique_ptr<Backend> backend, int threads) : backend_(std::move(backend)), threads_(threads) {}

  Device& device() override { return backend_->device(); }

  void launch(Stream& stream, const kernels::call::Any& call) override {
    Pool& pool = device().pool(Use::kWorkspace);
    pool.reset_peak();
    backend_->launch(stream, call);
    // No plan can know which products cuBLASLt will refuse, so what they then take is beyond it.
    if (std::getenv("FSDP_EMULATOR_CUBLAS") != nullptr) return;
    const int64_t promised = device().space() == Space::kHost
                                 ? kernels::cpu::workspace_bytes({device(), threads_, &convolutions_}, call)
                                 : kernels::cuda::workspace_bytes(call);
    EXPECT_LE(pool.stats().peak_live_bytes, round_up(promised, Pool::kAlignment)) << name_of(call);
  }

 private:
  std::unique_ptr<Backend> backend_;
  int threads_;
  kernels::cpu::ConvolutionPlans convolutions_;
};

}  // namespace

std::unique_ptr<Backend> watch_workspace(std::unique_ptr<Backend> backend, int threads) {
  return std::make_unique<WorkspaceWatch>(std::move(backend), threads);
}

}  // namespace fsdp::test
