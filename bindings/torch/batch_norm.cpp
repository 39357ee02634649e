#include "batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "model.h"

namespace fsdp::libtorch::detail {
namespace {

/// Returns every dimension but the channels'.
std::vector<int64_t> dimensions_to_reduce(const Tensor& input) {
  std::vector<int64_t> dimensions{0};
  for (int64_t dimension = 2; dimension < input.dim(); ++dimension) dimensions.push_back(dimension);
  return dimensions;
}

/// Shapes a value for each channel so that it broadcasts over the input.
Tensor per_channel(const Tensor& values, const Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.view(shape);
}

/// These are fp32, and are those of all ranks' batches together. The variance is the biased one.
struct Moments {
  Tensor mean, variance, count;
};

Moments measure(Job& job, const Tensor& input) {
  const int64_t channels = input.size(1);
  const Tensor own = at::zeros({3, channels}, input.options().dtype(c10::kFloat));
  if (input.numel() > 0) {
    const auto [variance, mean] = at::var_mean(input.to(c10::kFloat), dimensions_to_reduce(input), false);
    own[0].copy_(mean);
    own[1].copy_(variance);
    own[2].fill_(input.numel() / channels);
  }
  const std::vector<Tensor> all = all_gather(job, own, "batch norm").unbind(1);
  const Tensor count = all[2].sum(0), shares = all[2] / count.clamp_min(1);
  const Tensor mean = (shares * all[0]).sum(0);
  return {mean, (shares * (all[1] + (all[0] - mean).square())).sum(0), count};
}

struct SharedUnit final : torch::CustomClassHolder {
  explicit SharedUnit(std::shared_ptr<Unit> its_unit) : unit(std::move(its_unit)) {}
  std::shared_ptr<Unit> unit;
};

struct SynchronizedNorm : torch::autograd::Function<SynchronizedNorm> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Tensor& bias, const Moments& moments, double epsilon, Unit* unit) {
    context->saved_data["unit"] =
        c10::IValue::make_capsule(c10::make_intrusive<SharedUnit>(unit->model().share(*unit)));
    context->save_for_backward({input, weight, moments.mean, (moments.variance + epsilon).rsqrt(), moments.count});
    if (input.numel() == 0) return input.clone();
    return at::batch_norm(input, weight, bias, moments.mean, moments.variance, false, 0, epsilon, true);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &weight = saved[1], &mean = saved[2], &inverse_deviation = saved[3],
                 &count = saved[4];
    const Tensor slope = gradients[0].to(c10::kFloat);
    const Tensor normalized = (input - per_channel(mean, input)).mul_(per_channel(inverse_deviation, input));
    const std::vector<int64_t> dimensions = dimensions_to_reduce(input);
    const Tensor of_bias = slope.sum(dimensions), of_weight = (slope * normalized).sum(dimensions);
    Tensor of_input;
    if (context->needs_input_grad(0)) {
      Job& job = static_cast<SharedUnit&>(*context->saved_data.at("unit").toCapsule()).unit->model().job();
      const Tensor means =
          all_gather(job, at::stack({of_bias, of_weight}), "backward of batch norm").sum(0) / count.clamp_min(1);
      of_input = normalized.mul_(per_channel(-means[1], input)).add_(slope).sub_(per_channel(means[0], input));
      of_input = of_input.mul_(per_channel(weight * inverse_deviation, input)).to(input.scalar_type());
    }
    return {of_input, of_weight, of_bias, {}, {}, {}};
  }
};

}  // namespace

Tensor synchronized_batch_norm(Unit& unit, const Tensor& input, const NormTensors& norm, double momentum,
                               double epsilon) {
  const Moments moments = measure(unit.model().job(), input.detach());
  if (norm.running_mean.defined()) {
    const Tensor rate = (moments.count > 1).to(c10::kFloat) * momentum;
    const Tensor unbiased = moments.variance * moments.count / (moments.count - 1).clamp_min(1);
    norm.running_mean.data().copy_(at::lerp(norm.running_mean.to(c10::kFloat), moments.mean, rate));
    norm.running_var.data().copy_(at::lerp(norm.running_var.to(c10::kFloat), unbiased, rate));
  }
  const Tensor weight = norm.weight.defined() ? norm.weight.to(c10::kFloat) : at::ones_like(moments.mean);
  const Tensor bias = norm.bias.defined() ? norm.bias.to(c10::kFloat) : at::zeros_like(moments.mean);
  return SynchronizedNorm::apply(input, weight, bias, moments, epsilon, &unit);
}

}  // namespace fsdp::libtorch::detail
