#pragma once

#include <memory>
#include <set>
#include <string>

#include "kernels/attention/calls.h"
#include "kernels/attention/cuda_fused.h"
#include "kernels/cuda/run.h"
#include "runtime/log.h"

namespace fsdp::kernels::cuda {

/// Sends attention to cuDNN's fused kernels wherever they can do it, and logs each reason why they cannot, once.
class AttentionRouter {
 public:
  /// Unless it is `deterministic`, the fused backward pass sums the gradients of queries in an order that varies.
  AttentionRouter(bool deterministic, Logger log)
      : fused_(make_fused_attention()), deterministic_(deterministic), log_(std::move(log)) {}

  /// Each returns false, with nothing enqueued, if the call is left to the tiled kernels.
  [[nodiscard]] bool try_fused(const Queue& queue, const call::Attention& c);
  [[nodiscard]] bool try_fused(const Queue& queue, const call::AttentionBackward& c);

 private:
  bool accepts(DType dtype, const call::AttentionShape& shape, const DropoutMask& mask);
  bool try_fused(const Queue& queue, FusedAttention::Pass pass, DType dtype, const call::AttentionShape& shape,
                 const FusedAttention::Addresses& tensors);
  /// Logs the reason if it is new, and returns false.
  bool decline(const Logger& log, const std::string& reason);

  std::unique_ptr<FusedAttention> fused_;  // Null in a build without cuDNN.
  bool deterministic_;
  Logger log_;
  std::set<std::string> reasons_;
};

}  // namespace fsdp::kernels::cuda
