#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>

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
      : fused_(make_fused_attention()),
        deterministic_(deterministic),
        log_(std::move(log)),
        first_rank_log_(log_.once()) {}

  /// Each returns false if the call is left to the tiled kernels, which overwrite whatever it has written.
  [[nodiscard]] bool try_fused(const Queue& queue, const call::Attention& c);
  [[nodiscard]] bool try_fused(const Queue& queue, const call::AttentionBackward& c);

 private:
  bool accepts(const call::AttentionInputs& in);
  bool try_fused(const Queue& queue, FusedAttention::Pass pass, const call::AttentionInputs& in,
                 FusedAttention::Addresses tensors);
  /// These take documents: all of them in one call, or else one call for each.
  bool try_ragged(const Queue& queue, FusedAttention::Pass pass, const call::AttentionInputs& in,
                  FusedAttention::Addresses tensors);
  bool try_each_document(const Queue& queue, FusedAttention::Pass pass, const call::AttentionInputs& in,
                         FusedAttention::Addresses tensors);
  bool try_dense(const Queue& queue, const FusedAttention::Problem& whole, const call::AttentionShape& shape,
                 const FusedAttention::Addresses& tensors);
  /// Returns false. A reason is logged once, or once for each `detail` that follows it, and only then formatted.
  bool decline(const Logger& log, std::string_view reason, std::string_view detail = {});

  std::unique_ptr<FusedAttention> fused_;  // Null in a build without cuDNN.
  bool deterministic_;
  Logger log_, first_rank_log_;
  std::set<std::string, std::less<>> logged_;
};

}  // namespace fsdp::kernels::cuda
