#include "fsdp/nn/clustering.h"

#include <cmath>

#include "fsdp/nn/functional.h"
#include "fsdp/nn/transformer.h"
#include "kernels/distributions/distributions.h"
#include "nn/autograd.h"
#include "nn/group_access.h"
#include "runtime/check.h"

namespace fsdp::nn {

Variable l2_normalize(const Variable& x) {
  constexpr float kLeastLength = 1e-12F;  // PyTorch's.
  Context& context = x.context();
  const auto width = static_cast<float>(x.shape().columns());
  const Tensor weight = context.empty({x.shape().columns()}, DType::kFloat32);
  kernels::fill(context.backend(), weight, 1 / std::sqrt(width));
  const Variable y =
      rms_norm(cast(x, DType::kFloat32), make_variable(context, weight), kLeastLength * kLeastLength / width);
  return context.autocast() ? y : cast(y, x.dtype());
}

// As logarithms, scaling is subtraction, and the constant totals that the textbook scales to cancel in the softmax.
Variable log_sinkhorn(const Variable& scores, float epsilon, int iterations, const Group& group) {
  require(scores.shape().dims() == 2, "Sinkhorn needs scores of [samples, classes], not {}", scores.shape());
  require(epsilon > 0 && std::isfinite(epsilon) && iterations >= 0,
          "Sinkhorn needs a positive epsilon and at least 0 iterations, not {} and {}", epsilon, iterations);
  Context& context = scores.context();
  Backend& backend = context.backend();
  const auto assign = [&] {
    Tensor log_q = Tensor::empty(context.device(), scores.shape(), DType::kFloat32);
    const Tensor own_weight = Tensor::empty(context.device(), {scores.shape().columns()}, DType::kFloat32);
    const Tensor weight = Tensor::empty(context.device(), own_weight.shape(), DType::kFloat32);
    kernels::scale(backend, log_q, value_of(scores), 1 / epsilon);
    if (iterations == 0) kernels::log_softmax(backend, log_q, log_q, 1);
    for (int i = 0; i < iterations; ++i) {
      kernels::log_sum_exp_columns(backend, own_weight, log_q);
      kernels::log_sum_exp_columns(backend, weight, GroupAccess::all_gather(group, context, own_weight, "Sinkhorn"));
      kernels::log_softmax(backend, log_q, log_q, 1, weight);
    }
    return log_q;
  };
  return make_variable(context, context.allocator().keep(assign));
}

Variable soft_cross_entropy_sum(const Variable& logits, const Variable& log_targets, float temperature) {
  require(temperature > 0 && std::isfinite(temperature), "a softmax needs a positive temperature, not {}", temperature);
  Context& context = logits.context();
  const Variable wide = cast(logits, DType::kFloat32);
  const Tensor log_p = context.empty(wide.shape(), DType::kFloat32);
  const Tensor losses = context.empty({wide.shape().rows()}, DType::kFloat32);
  Tensor total = context.empty({}, DType::kFloat32);
  kernels::log_softmax(context.backend(), log_p, value_of(wide), 1 / temperature);
  kernels::soft_cross_entropy(context.backend(), losses, log_p, value_of(log_targets));
  kernels::total(context.backend(), total, losses);
  return record(std::move(total), {wide}, [log_p, log_q = value_of(log_targets), temperature](const Gradients& d) {
    kernels::soft_cross_entropy_backward(d.backend, d.of(0), d.of_output, log_p, log_q, 1 / temperature);
  });
}

}  // namespace fsdp::nn
