#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::nn {

Variable VariableAccess::make(Context& context, Tensor value, std::shared_ptr<Node> node) {
  Variable x;
  x.context_ = &context;
  x.value_ = std::make_shared<const Tensor>(std::move(value));
  x.node_ = std::move(node);
  return x;
}

const Tensor& VariableAccess::value(const Variable& x) {
  static const Tensor undefined;
  return x.value_ ? *x.value_ : undefined;
}

Variable::Variable(Context& context, std::span<const float> values, const Shape& shape)
    : Variable(make_variable(context, to_device(context.device(), values, shape))) {}

Variable::Variable(Context& context, std::span<const int32_t> values, const Shape& shape)
    : Variable(make_variable(context, to_device(context.device(), values, shape))) {}

Variable Variable::leaf(const Variable& values) {
  return make_variable(values.context(), value_of(values), std::make_shared<Node>(values.shape(), values.dtype()));
}

Context& Variable::context() const {
  require(defined(), "an undefined variable was used");
  return *context_;
}

const Shape& Variable::shape() const { return value_of(*this).shape(); }

DType Variable::dtype() const { return value_of(*this).dtype(); }

Variable Variable::grad() const {
  return node_ && node_->grad_.defined() ? make_variable(context(), node_->grad_) : Variable();
}

std::vector<float> Variable::to_vector() const {
  Device& device = context().device();
  if (dtype() == DType::kFloat32) return to_host<float>(device, value_of(*this));
  const Tensor wide = Tensor::empty(device, shape(), DType::kFloat32);
  kernels::copy(context().backend(), wide, value_of(*this));
  return to_host<float>(device, wide);
}

float Variable::item() const {
  require(shape().numel() == 1, "item() needs one element, not shape {}", shape());
  return to_vector().front();
}

}  // namespace fsdp::nn
