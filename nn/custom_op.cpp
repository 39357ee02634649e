#include "fsdp/nn/custom_op.h"

#include <algorithm>

#include "nn/autograd.h"
#include "nn/override.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// The backward function that the graph calls, around the user's.
struct CustomBackward {
  void operator()(const Gradients& d) const {
    Mode quiet = mode;
    quiet.grad_enabled = false;
    const Override as_in_forward(d.context.mode(), quiet);
    Variables gradients = backward(make_variable(d.context, d.of_output), saved);
    check(d, gradients);
    for (int i = 0; i < std::ssize(gradients); ++i) {
      if (!d.wanted(i) || !gradients[i].defined()) continue;
      Tensor gradient = value_of(std::exchange(gradients[i], {}));
      // A tensor that others hold may be a parameter, whose memory goes away when backward leaves its unit.
      if (gradient.unique() && gradient.dtype() == inputs[i].dtype) {
        d.give(i, std::move(gradient));
      } else {
        kernels::copy(d.backend, d.of(i), gradient);
      }
    }
  }

  void check(const Gradients& d, const Variables& gradients) const {
    require(gradients.size() == inputs.size(),
            "custom_op '{}' has {} input(s), but its backward returned {} gradient(s). Return one for each input, and "
            "Variable() for an input that gets none",
            name, inputs.size(), gradients.size());
    for (int i = 0; i < std::ssize(gradients); ++i) {
      if (!d.wanted(i) || !gradients[i].defined()) continue;
      require(gradients[i].shape() == inputs[i].shape,
              "the backward of custom_op '{}' returned a gradient of shape {} for input {}, whose shape is {}. If "
              "forward broadcast that input, use sum_to_size",
              name, gradients[i].shape(), i, inputs[i].shape);
      require(is_compute_type(gradients[i].dtype()),
              "the backward of custom_op '{}' returned a gradient of {} for input {}. Cast it to a floating dtype",
              name, gradients[i].dtype(), i);
    }
  }

  struct Input {
    Shape shape;
    DType dtype;
  };

  std::string name;
  std::vector<Input> inputs;
  Mode mode;  // As it was before forward, so that dropout draws the same masks.
  Variables saved;
  std::function<Variables(const Variable&, const Variables&)> backward;
};

/// Runs `forward` without a graph. A gradient would not reach a variable that it uses but that is not among the
/// inputs, so that is an error.
Variable run_custom_forward(Context& context, const std::string& name, const Variables& inputs,
                            const std::function<Variable()>& forward) {
  if (!context.grad_enabled()) return forward();
  const auto check_listed = [&](const Variable& used) {
    const auto same = [&](const Variable& input) { return node_of(input) == node_of(used); };
    require(!used.requires_grad() || std::ranges::any_of(inputs, same),
            "the forward of custom_op '{}' uses a variable of shape {} that needs a gradient but is not among its "
            "inputs. List it there, or detach it",
            name, used.shape());
  };
  const Override checking(context.input_check(), check_listed);
  const NoGrad no_grad(context);
  Variable result = forward();
  check_listed(result);
  return result;
}

int64_t total_bytes(const Variables& variables) {
  int64_t bytes = 0;
  for (const Variable& each : variables) bytes += each.defined() ? value_of(each).bytes() : 0;
  return bytes;
}

}  // namespace

Variable custom_op(const std::string& name, const Variables& inputs, const std::function<Variable()>& forward,
                   std::function<Variables(const Variable& dy)> backward) {
  return custom_op(
      name, inputs, [&](Variables& /*saved*/) { return forward(); },
      [backward = std::move(backward)](const Variable& dy, const Variables& /*saved*/) { return backward(dy); });
}

Variable custom_op(const std::string& name, const Variables& inputs,
                   const std::function<Variable(Variables& saved)>& forward,
                   std::function<Variables(const Variable& dy, const Variables& saved)> backward) {
  require(std::ranges::any_of(inputs, &Variable::defined), "custom_op '{}' needs at least one defined input", name);
  Context& context = common_context(list_inputs(inputs));
  CustomBackward custom{.name = name, .mode = context.mode(), .backward = std::move(backward)};
  for (const Variable& input : inputs) custom.inputs.push_back({input.shape(), input.dtype()});
  const Variable result = run_custom_forward(context, name, inputs, [&] { return forward(custom.saved); });
  require(
      result.defined() && is_compute_type(result.dtype()),
      "the forward of custom_op '{}' must return a variable of fp32, bf16 or fp16. A result of another dtype has no "
      "gradient, so compute it without custom_op",
      name);
  return record(value_of(result), list_inputs(inputs), std::move(custom));
}

bool KernelArguments::on_gpu() const { return context_.device().space() != Space::kHost; }

void* KernelArguments::stream() const { return context_.device().compute().native_handle(); }

std::span<std::byte> KernelArguments::bytes(bool output, size_t index, int64_t element_bytes,
                                            std::optional<DType> dtype) const {
  const Variables& list = output ? outputs_ : kernel_.inputs;
  const std::string_view role = output ? "output" : "input";
  require(index < list.size(), "kernel '{}' asked for {} {}, but has only {}", kernel_.name, role, index, list.size());
  if (!list[index].defined()) return {};
  const Tensor& tensor = value_of(list[index]);
  if (dtype ? *dtype != tensor.dtype() : element_bytes != size_of(tensor.dtype())) {
    fail("kernel '{}' asked for {} {} as {}, but it is {}. Cast the variable, or ask for its own type", kernel_.name,
         role, index, dtype ? std::string(to_string(*dtype)) : fmt::format("elements of {} byte(s)", element_bytes),
         tensor.dtype());
  }
  if (tensor.numel() == 0) return {};
  return {tensor.data(), static_cast<size_t>(tensor.bytes())};
}

Variables launch(const Kernel& kernel, const std::function<void(const KernelArguments&)>& body) {
  require(std::ranges::any_of(kernel.inputs, &Variable::defined) && !kernel.outputs.empty(),
          "kernel '{}' needs at least one defined input and one output", kernel.name);
  Context& context = common_context(list_inputs(kernel.inputs));
  require(!context.grad_enabled() || std::ranges::none_of(kernel.inputs, &Variable::requires_grad),
          "kernel '{}' has an input that needs a gradient, and would give it none. Launch it inside a custom_op, or "
          "detach the input",
          kernel.name);
  if (const InputCheck& check = context.input_check()) std::ranges::for_each(kernel.inputs, std::cref(check));

  Variables outputs;
  outputs.reserve(kernel.outputs.size());
  for (const auto& [shape, dtype] : kernel.outputs)
    outputs.push_back(make_variable(context, context.empty(shape, dtype)));
  if (total_bytes(outputs) == 0) return outputs;

  Device& device = context.device();
  const Work work{kernel.flops > 0 ? Activity::kMatmul : Activity::kKernels,
                  total_bytes(kernel.inputs) + total_bytes(outputs), kernel.flops};
  const Span span(device.timeline(), device.compute(), kernel.name, work);
  if (device.dry()) return outputs;
  if (device.space() == Space::kHost && device.compute().asynchronous()) device.compute().synchronize();
  // A dry run would miss an operation inside the body, and a recomputation could stop at it with the outputs unwritten.
  const Override refusing(context.input_check(), [&](const Variable& /*input*/) {
    fail("kernel '{}' calls another operation in its body. Call that before launch, and pass its result as an input",
         kernel.name);
  });
  body(KernelArguments(context, kernel, outputs));
  return outputs;
}

}  // namespace fsdp::nn
