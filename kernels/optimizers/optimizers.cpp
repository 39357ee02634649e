#include "kernels/optimizers/optimizers.h"

#include <cmath>

#include "kernels/operands.h"
#include "kernels/optimizers/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

call::Update resolve(const Operands& use, const Update& update) {
  const int64_t numel = update.weight.numel();
  call::Update resolved{.weight = use.array<float>({"weight", update.weight}, numel),
                        .grad = use.array<float>({"grad", update.grad}, numel),
                        .grad_factor = use.optional_scalar({"grad_factor", update.grad_factor}),
                        .numel = numel};
  if (update.copy.defined()) {
    resolved.copy = use.out({"copy", update.copy});
    use.check_same_numel({"copy", update.copy}, {"weight", update.weight});
  }
  return resolved;
}

}  // namespace

void adamw_step(Executor on, const Update& update, const Tensor& mean, const Tensor& variance, const AdamW& rule,
                int64_t step) {
  require(step >= 1, "adamw_step: steps count from 1, not {}", step);
  require(rule.beta1 >= 0 && rule.beta1 < 1 && rule.beta2 >= 0 && rule.beta2 < 1,
          "adamw_step: the betas must be in [0, 1), not {} and {}", rule.beta1, rule.beta2);
  const Operands use("adamw_step", on);
  const int64_t numel = update.weight.numel();
  const auto correction = [step](double beta) { return 1 - std::pow(beta, static_cast<double>(step)); };
  const call::AdamWStep arguments{.update = resolve(use, update),
                                  .mean = use.array<float>({"mean", mean}, numel),
                                  .variance = use.array<float>({"variance", variance}, numel),
                                  .mean_rate = static_cast<float>(1 - rule.beta1),
                                  .variance_keep = static_cast<float>(rule.beta2),
                                  .variance_rate = static_cast<float>(1 - rule.beta2),
                                  .weight_keep = static_cast<float>(1 - rule.lr * rule.weight_decay),
                                  .step_size = static_cast<float>(rule.lr / correction(rule.beta1)),
                                  .deviation_scale = static_cast<float>(1 / std::sqrt(correction(rule.beta2))),
                                  .epsilon = static_cast<float>(rule.epsilon)};
  if (numel > 0) use.launch(arguments);
}

void sgd_step(Executor on, const Update& update, const Tensor& velocity, const Sgd& rule) {
  require(velocity.defined() || rule.momentum == 0, "sgd_step: a momentum of {} needs a velocity", rule.momentum);
  const Operands use("sgd_step", on);
  const int64_t numel = update.weight.numel();
  const call::SgdStep arguments{
      .update = resolve(use, update),
      .velocity = velocity.defined() ? use.array<float>({"velocity", velocity}, numel) : nullptr,
      .lr = static_cast<float>(rule.lr),
      .momentum = static_cast<float>(rule.momentum),
      .weight_decay = static_cast<float>(rule.weight_decay)};
  if (numel > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
