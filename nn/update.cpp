#include "fsdp/nn/update.h"

#include <algorithm>

#include "nn/autograd.h"
#include "runtime/check.h"
#include "sharding/update_rule.h"

namespace fsdp::nn {

Variable& ParameterUpdate::state(std::string_view name) {
  const auto found = std::ranges::find(state_names_, name);
  require(found != state_names_.end(), "the optimizer has no state named '{}'. Add that name to its kState", name);
  return state_[found - state_names_.begin()];
}

void detail::update_with_variables(fsdp::detail::RuleArguments& arguments,
                                   const std::function<void(ParameterUpdate&)>& update) {
  // A context of its own keeps the rule clear of the model's autocast and recomputation.
  Context context(arguments.on.backend);
  const NoGrad no_grad(context);
  const Shape shape = arguments.weight.shape();

  // The variables take the tensors over, so that each is freed as soon as the rule has replaced it.
  ParameterUpdate parameter;
  parameter.weight = make_variable(context, std::exchange(arguments.weight, {}));
  parameter.grad = make_variable(context, std::exchange(arguments.grad, {}));
  parameter.step = arguments.step;
  parameter.state_names_ = arguments.state_names;
  for (Tensor& array : arguments.state) parameter.state_.push_back(make_variable(context, std::exchange(array, {})));

  update(parameter);

  const auto result = [&](const Variable& values, std::string_view name) {
    require(values.defined(), "the optimizer left its {} undefined. Assign new values to it, or leave it alone", name);
    require(values.shape() == shape && values.dtype() == DType::kFloat32,
            "the optimizer made its {} {} {}, but it must stay fp32 {}", name, values.dtype(), values.shape(), shape);
    return value_of(values);
  };
  arguments.weight = result(parameter.weight, "weight");
  for (size_t i = 0; i < arguments.state.size(); ++i) {
    arguments.state[i] = result(parameter.state_[i], arguments.state_names[i]);
  }
}

}  // namespace fsdp::nn
