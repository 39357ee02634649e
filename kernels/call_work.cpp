#include "kernels/call_work.h"

#include <array>

namespace fsdp::kernels::call {
namespace {

/// In the order of Variant.
constexpr std::array kNames{
    // clang-format off
    "zero", "fill", "fill_random", "scale", "copy_columns", "add", "sum_rows", "activate", "activate_backward",
    "swiglu", "swiglu_backward", "dropout", "matmul", "layer_norm", "layer_norm_backward", "rms_norm",
    "rms_norm_backward", "rope", "attention", "attention_backward", "embedding", "embedding_backward", "cross_entropy",
    "cross_entropy_backward", "squared_error", "squared_error_backward", "add_exactly", "add_to_norm", "total",
    "clip_factor", "adamw_step", "sgd_step", "convolution", "pool", "pool_backward", "gate_channels",
    "gate_channels_backward", "channel_moments", "merge_moments", "fixed_statistics", "batch_norm", "batch_norm_sums",
    "batch_norm_backward", "log_softmax", "log_sum_exp_columns", "soft_cross_entropy", "soft_cross_entropy_backward",
    // clang-format on
};
static_assert(kNames.size() == std::variant_size_v<Variant>);

Work products(double multiplications) { return {.activity = Activity::kMatmul, .flops = 2 * multiplications}; }

/// Of one product, over the half of the scores that is not masked.
double multiplications(const AttentionShape& shape) {
  return static_cast<double>(shape.batch * shape.heads * shape.length * shape.head_size) *
         static_cast<double>(shape.length + 1) / 2;
}

Work classify(const Matmul& c) { return products(static_cast<double>(c.m * c.n) * static_cast<double>(c.k)); }
Work classify(const Attention& c) { return products(2 * multiplications(c.shape)); }
Work classify(const AttentionBackward& c) { return products(5 * multiplications(c.shape)); }
Work classify(const Convolution& c) {
  const int64_t pixels = c.shape.y_numel() / c.shape.out_channels;
  return products(static_cast<double>(pixels) * static_cast<double>(c.shape.weight_numel()));
}

template <class Call>
Work classify(const Call& /*c*/) {
  constexpr bool kUpdates = std::is_same_v<Call, AdamWStep> || std::is_same_v<Call, SgdStep> ||
                            std::is_same_v<Call, AddToNorm> || std::is_same_v<Call, ClipFactor>;
  return {kUpdates ? Activity::kOptimizer : Activity::kKernels};
}

}  // namespace

const char* name_of(const Any& call) { return kNames.at(call.arguments.index()); }

Work work_of(const Any& call, int64_t bytes) {
  Work work = std::visit([](const auto& arguments) { return classify(arguments); }, call.arguments);
  work.bytes = bytes;
  return work;
}

}  // namespace fsdp::kernels::call
