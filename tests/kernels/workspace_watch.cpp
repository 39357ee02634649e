#include "tests/kernels/workspace_watch.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "kernels/any_call.h"
#include "kernels/convolution/cpu.h"
#include "runtime/arithmetic.h"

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
    // No plan can know which matmuls cuBLASLt will refuse, so what they then take is beyond it.
    if (std::getenv("FSDP_EMULATOR_CUBLAS") != nullptr) return;
    const int64_t promised = device().space() == Space::kHost ? call.cpu_workspace({device(), threads_, &convolutions_})
                                                              : call.cuda_workspace();
    EXPECT_LE(pool.stats().peak_live_bytes, round_up(promised, Pool::kAlignment)) << call.name();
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
