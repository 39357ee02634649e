#include "fsdp/nn/batch_norm.h"

#include "kernels/batch_norm/batch_norm.h"
#include "nn/autograd.h"
#include "nn/group_access.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// Not from the allocator: recomputation does not make these again.
Tensor floats(Context& context, int64_t numel) { return Tensor::empty(context.device(), {numel}, DType::kFloat32); }

void check_input(const Module& layer, const Variable& x, const Variable& weight) {
  if (x.shape().dims() >= 2 && x.shape().columns() == weight.shape().numel()) return;
  fail("batch norm '{}' needs a batch with {} channels, which come last, but got shape {}", layer.name(),
       weight.shape().numel(), x.shape());
}

Tensor fixed_statistics(Context& context, const Variable& mean, const Variable& variance, float epsilon) {
  return context.allocator().keep([&] {
    Tensor statistics = floats(context, kernels::statistics_numel(mean.shape().numel()));
    kernels::fixed_statistics(context.backend(), statistics, value_of(mean), value_of(variance), epsilon);
    return statistics;
  });
}

/// The ranks whose batches made a call's statistics.
struct Batch {
  Group group;
  std::string layer;
};

Variable normalize(const Variable& x, const Tensor& statistics, const Variable& weight, const Variable& bias,
                   std::optional<Batch> batch = {}) {
  Tensor y = x.context().empty(x.shape(), x.dtype());
  kernels::batch_norm(x.context().backend(), y, value_of(x), statistics, value_of(weight), value_of(bias));
  const bool needs_sums = batch || weight.requires_grad() || bias.requires_grad();
  auto backward = [input = needs_sums ? value_of(x) : Tensor(), w = value_of(weight), statistics,
                   batch = std::move(batch)](const Gradients& d) {
    const int64_t channels = w.numel();
    Tensor sums;
    if (input.defined()) {
      sums = floats(d.context, 2 * channels);
      kernels::batch_norm_sums(d.backend, sums, d.of_output, input, statistics);
      if (d.wanted(1)) kernels::copy(d.backend, d.of(1), sums.slice(channels, channels));
      if (d.wanted(2)) kernels::copy(d.backend, d.of(2), sums.slice(0, channels));
    }
    if (!d.wanted(0)) return;
    if (!batch) return kernels::batch_norm_backward(d.backend, d.of(0), d.of_output, statistics, w);
    GroupAccess::all_reduce(batch->group, d.context, sums, "backward of " + batch->layer);
    kernels::batch_norm_backward(d.backend, d.of(0), d.of_output, statistics, w, input, sums);
  };
  return record(std::move(y), {x, weight, bias}, std::move(backward));
}

std::string describe(const BatchNorm& layer) { return "batch norm " + layer.name(); }

}  // namespace

BatchNorm::BatchNorm(int64_t channels, const BatchNormOptions& options)
    : weight(add_parameter("weight", {channels}, Init::constant(options.scale))),
      bias(add_parameter("bias", {channels}, Init::constant(0))),
      running_mean(add_buffer("running_mean", {channels})),
      running_var(add_buffer("running_var", {channels}, {1})),
      num_batches_tracked(add_buffer("num_batches_tracked", {}, {}, DType::kInt64)),
      options_(options) {
  require(channels > 0 && options.epsilon > 0 && options.momentum >= 0 && options.momentum <= 1,
          "batch norm needs channels, a positive epsilon and a momentum from 0 to 1, not {}, {} and {}", channels,
          options.epsilon, options.momentum);
}

Variable BatchNorm::forward(const Variable& x) const {
  check_input(*this, x, weight);
  Context& context = x.context();
  if (!training()) {
    return normalize(x, fixed_statistics(context, running_mean, running_var, options_.epsilon), weight, bias);
  }
  const Tensor statistics = context.allocator().keep([&] { return batch_statistics(x); });
  return normalize(x, statistics, weight, bias, Batch{group_, describe(*this)});
}

Tensor BatchNorm::batch_statistics(const Variable& x) const {
  Context& context = x.context();
  const int64_t channels = x.shape().columns();
  const Tensor moments = floats(context, kernels::moments_numel(channels));
  kernels::channel_moments(context.backend(), moments, value_of(x));
  Tensor statistics = floats(context, kernels::statistics_numel(channels));
  kernels::merge_moments(
      context.backend(), statistics,
      {value_of(running_mean), value_of(running_var), value_of(num_batches_tracked), options_.momentum},
      GroupAccess::all_gather(group_, context, moments, describe(*this)), options_.epsilon);

  // Only the device knows the group's count. If that is one, no rank has more, so the others need not wait to see it.
  if (x.shape().rows() <= 1 && to_host<float>(context.device(), statistics.slice(2 * channels, 1)).front() == 1) {
    fail(
        "batch norm '{}' got just one value per channel{}, which has no variance. Train it on larger batches or images",
        name(), group_.size() > 1 ? fmt::format(" from its {} ranks together", group_.size()) : "");
  }
  return statistics;
}

void BatchNorm::adjust(ShardOptions& options) const {
  options = {.reshard_after_forward = false, .flatten = false, .cast_inputs = false};
}

FrozenBatchNorm::FrozenBatchNorm(int64_t channels, float epsilon)
    : weight(add_buffer("weight", {channels}, {1})),
      bias(add_buffer("bias", {channels})),
      running_mean(add_buffer("running_mean", {channels})),
      running_var(add_buffer("running_var", {channels}, {1})),
      epsilon_(epsilon) {
  require(channels > 0 && epsilon >= 0, "batch norm needs channels and an epsilon of at least 0, not {} and {}",
          channels, epsilon);
}

Variable FrozenBatchNorm::forward(const Variable& x) const {
  check_input(*this, x, weight);
  return normalize(x, fixed_statistics(x.context(), running_mean, running_var, epsilon_), weight, bias);
}

std::vector<BatchNorm*> batch_norms(Module& model) {
  std::vector<BatchNorm*> found;
  for (const Module* module : model.modules()) {
    if (const auto* layer = dynamic_cast<const BatchNorm*>(module)) found.push_back(const_cast<BatchNorm*>(layer));
  }
  return found;
}

void synchronize_batch_norms(Module& model, const Group& over) {
  for (BatchNorm* layer : batch_norms(model)) layer->synchronize(over);
}

}  // namespace fsdp::nn
