#pragma once

#include "kernels/backend.h"
#include "kernels/convolution/cpu.h"
#include "runtime/dry_device.h"

namespace fsdp {

/// Runs no kernel, but sets aside the workspace that the CPU's or the GPU's back end would.
class DryBackend final : public Backend {
 public:
  /// The CPU's kernels take workspace for each of their `threads`.
  DryBackend(Space space, const Rates& rates, int threads)
      : device_(space, rates), cpu_{device_, threads, &convolutions_} {}

  DryDevice& device() override { return device_; }
  void launch(Stream& stream, const kernels::call::Any& call) override;

 private:
  DryDevice device_;
  kernels::cpu::ConvolutionPlans convolutions_;
  kernels::cpu::Context cpu_;
};

}  // namespace fsdp
