// What happens to an operation that uses a sharded parameter, or that runs inside a call of a sharded model.
#include <torch/csrc/autograd/graph_task.h>

#include "batch_norm.h"
#include "call.h"
#include "dispatch.h"

namespace fsdp::libtorch::detail {
namespace {

[[noreturn]] void refuse_use(const Parameter& parameter, const Operation& operation) {
  if (operation.name() == "_to_copy") {
    throw Error("parameter '" + parameter.name() +
                "' is sharded, so it cannot be converted or moved. Choose its dtype with ShardOptions::precision and "
                "its device with the job's options, or copy it inside summon_full_params");
  }
  if (parameter.unit().model().summoned) {
    throw Error("parameter '" + parameter.name() + "' is not among those that are summoned. Summon the whole model");
  }
  if (torch::autograd::get_current_graph_task_id() != -1) parameter.unit().require_backward(parameter.name());
  throw Error(parameter.complaint());
}

/// Gathers the parameters that an operation reads, and refuses to let it write any.
void use_parameters(const Operation& operation) {
  std::vector<Unit*> units;
  const Parameter* absent = nullptr;
  operation.for_each_tensor([&](const Tensor& tensor, size_t index) {
    const Parameter* parameter = Parameter::of(tensor);
    if (parameter == nullptr || parameter->summoned()) return;
    if (operation.name() == "embedding_renorm_") {
      throw Error(
          "parameter '" + parameter->name() +
          "' is sharded, so max_norm cannot change it. Leave that option out, and scale the rows that were looked up");
    }
    if (operation.writes_argument(index)) {
      throw Error("parameter '" + parameter->name() + "' is sharded, so " + std::string(operation.name()) +
                  " cannot change it. Train it with fsdp::libtorch::Optimizer<YourOptimizer>, edit it between passes "
                  "inside summon_full_params, or make it a buffer");
    }
    units.push_back(&parameter->unit());
    if (!parameter->unit().gathered()) absent = parameter;
  });
  if (absent != nullptr && !operation.ignores_values()) {
    std::erase_if(units, [&](const Unit* unit) { return &unit->model() != &absent->unit().model(); });
    if (!gather_on_use(units) && !operation.makes_views()) refuse_use(*absent, operation);
  }
  operation.go_on_after(kParameterKey);
}

/// Buffers stay in fp32 and fp64 inputs in fp64, and both widen the activations that they meet. An operation that
/// refuses mixed dtypes then runs in its parameter's. Without one it runs in fp32, except for attention, which is far
/// faster in a half type.
void match_dtypes(const Operation& operation) {
  std::optional<c10::ScalarType> of_parameter, half;
  bool wide = false, exact = false;
  operation.for_each_tensor([&](const Tensor& tensor, size_t /*index*/) {
    if (!tensor.defined()) return;
    if (Parameter::of(tensor) != nullptr) of_parameter = tensor.scalar_type();
    if (c10::isReducedFloatingType(tensor.scalar_type())) half = tensor.scalar_type();
    wide = wide || tensor.scalar_type() == c10::kFloat;
    exact = exact || tensor.scalar_type() == c10::kDouble;
  });
  const c10::impl::ExcludeDispatchKeyGuard once(kCallKey);
  if ((half && wide) || (exact && (half || wide))) {
    const c10::ScalarType type =
        of_parameter.value_or(half && operation.name().ends_with("attention") ? *half : c10::kFloat);
    const auto cast = [&](const Tensor& tensor) {
      return tensor.defined() && tensor.is_floating_point() ? tensor.to(type) : tensor;
    };
    for (c10::IValue& argument : operation.arguments()) {
      if (argument.isTensor()) argument = cast(argument.toTensor());
      if (!argument.isTensorList()) continue;
      std::vector<Tensor> list = argument.toTensorVector();
      std::ranges::transform(list, list.begin(), cast);
      argument = list;
    }
  }
  operation.go_on_after(kCallKey);
}

/// LibTorch takes an input in a half type beside fp32 statistics, if the weight and the bias are fp32 too.
void run_norm(const Operation& operation) {
  const c10::impl::ExcludeDispatchKeyGuard once(kCallKey);
  const std::span<c10::IValue> arguments = operation.arguments();
  const auto tensor = [&](size_t index) {
    return arguments[index].isTensor() ? arguments[index].toTensor() : Tensor();
  };
  const bool in_fp64 = tensor(1).defined() && tensor(1).scalar_type() == c10::kDouble;
  if (tensor(0).scalar_type() == c10::kDouble && !in_fp64 && (tensor(1).defined() || tensor(3).defined()))
    arguments[0] = tensor(0).to(c10::kFloat);
  const Tensor input = tensor(0);
  const NormTensors norm{tensor(1), tensor(2), tensor(3), tensor(4)};
  const Parameter* weight = Parameter::of(norm.weight);
  Unit* unit = weight != nullptr ? &weight->unit() : current_unit();
  if (operation.name() == "batch_norm" && arguments[5].toBool() && unit != nullptr &&
      unit->options().synchronize_batch_norms && !unit->model().summoned) {
    Tensor output = synchronized_batch_norm(*unit, input, norm, arguments[6].toDouble(), arguments[7].toDouble());
    torch::jit::drop(operation.stack, arguments.size());
    operation.stack.emplace_back(std::move(output));
    return;
  }
  if (input.scalar_type() != c10::kDouble) {
    const c10::ScalarType type = norm.running_mean.defined() ? norm.running_mean.scalar_type() : c10::kFloat;
    for (size_t index = type == c10::kFloat ? 1 : 0; index < 3; ++index) {
      if (tensor(index).defined()) arguments[index] = tensor(index).to(type);
    }
  }
  operation.go_on_after(kCallKey);
}

struct Registrations {
  Registrations() {
    on_parameters.fallback(boxed<use_parameters>());
    on_the_rest.fallback(torch::CppFunction::makeFallthrough());
    for (const char* name : {"batch_norm", "instance_norm"}) in_calls.impl(name, boxed<run_norm>());
    for (const char* name : {"addmm",
                             "baddbmm",
                             "bilinear",
                             "bmm",
                             "conv1d",
                             "conv1d.padding",
                             "conv2d",
                             "conv2d.padding",
                             "conv3d",
                             "conv3d.padding",
                             "conv_transpose1d",
                             "conv_transpose2d.input",
                             "conv_transpose3d.input",
                             "convolution",
                             "einsum",
                             "group_norm",
                             "gru.data",
                             "gru.input",
                             "gru_cell",
                             "layer_norm",
                             "linear",
                             "lstm.data",
                             "lstm.input",
                             "lstm_cell",
                             "matmul",
                             "mm",
                             "mv",
                             "prelu",
                             "rnn_relu.data",
                             "rnn_relu.input",
                             "rnn_tanh.data",
                             "rnn_tanh.input",
                             "scaled_dot_product_attention"}) {
      in_calls.impl(name, boxed<match_dtypes>());
    }
  }

  torch::Library on_parameters = kernels_for("_", kParameterKey);
  torch::Library on_the_rest = kernels_for("_", kCallKey);
  torch::Library in_calls = kernels_for("aten", kCallKey);
};

}  // namespace

// They are never taken back, since a model may be a global that outlives them.
void register_operators() { [[maybe_unused]] static const Registrations* const registered = new Registrations; }

}  // namespace fsdp::libtorch::detail
