#include "fsdp/models/spatial_bottleneck.h"

#include "fsdp/job.h"
#include "fsdp/nn/batch_norm.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/halo_convolution.h"
#include "models/check.h"

namespace fsdp::models {

SpatialBottleneck::SpatialBottleneck(const SpatialBottleneckOptions& options, const nn::Group& group) {
  const auto add_norm = [&](const std::string& name, int64_t channels) -> Layer {
    if (options.norm == SpatialBottleneckOptions::Norm::kFrozen) return add_module<nn::FrozenBatchNorm>(name, channels);
    auto norm = add_module<nn::BatchNorm>(name, channels);
    norm->synchronize(group);
    return norm;
  };
  const auto add_layer = [&](const std::string& name, const std::string& norm_name, int64_t inputs, int64_t outputs,
                             int64_t size, const nn::HaloConv2dOptions& steps) -> Layer {
    const auto convolution = add_module<nn::HaloConv2d>(name, inputs, outputs, size, group, steps);
    return [convolution, norm = add_norm(norm_name, outputs)](const nn::Variable& x) { return norm(convolution(x)); };
  };

  const int64_t first_stride = options.stride_in_1x1 ? options.stride : 1;
  const int64_t second_stride = options.stride_in_1x1 ? 1 : options.stride;
  layers_ = {add_layer("conv1", "bn1", options.inputs, options.middle, 1, {first_stride}),
             add_layer("conv2", "bn2", options.middle, options.middle, 3, {second_stride, options.dilation}),
             add_layer("conv3", "bn3", options.middle, options.outputs, 1, {})};
  if (options.stride != 1 || options.inputs != options.outputs) {
    downsample_ = add_layer("downsample.0", "downsample.1", options.inputs, options.outputs, 1, {options.stride});
  }
}

nn::Variable SpatialBottleneck::forward(const nn::Variable& x) const {
  // Each step is a statement, so that a result which backward does not need is freed before the next is made.
  nn::Variable y = nn::relu(layers_[0](x));
  y = nn::relu(layers_[1](y));
  y = layers_[2](y);
  y = y + (downsample_ ? downsample_(x) : x);
  return nn::relu(y);
}

void sum_gradients_within(const nn::Group& group, const nn::Module& model, nn::JobContext& context) {
  require(model.sharded(), "module '{}' is not sharded yet. Call sum_gradients_within after fully_shard", model.name());
  const int ranks = context.job().size();
  require(ranks % group.size() == 0,
          "the model is sharded over {} rank(s), which groups of {} do not divide. Take the group from its context",
          ranks, group.size());
  const bool mean = !context.job().sums_gradients();
  nn::set_gradient_divide_factors(model, DivideFactors::mean(mean ? ranks / group.size() : 1));
}

}  // namespace fsdp::models
