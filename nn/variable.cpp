#include "kernels/map/map.h"
#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

template <class T>
std::vector<T> read_as(const Variable& x) {
  Context& context = x.context();
  if (x.dtype() == dtype_of<T>()) return to_host<T>(context.device(), value_of(x));
  const Tensor converted = Tensor::empty(context.device(), x.shape(), dtype_of<T>());
  kernels::map(context.backend(), converted, kernels::Function::kIdentity, value_of(x));
  return to_host<T>(context.device(), converted);
}

}  // namespace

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

std::vector<float> Variable::to_vector() const { return read_as<float>(*this); }

std::vector<int32_t> Variable::to_int_vector() const { return read_as<int32_t>(*this); }

float Variable::item() const {
  require(shape().numel() == 1, "item() needs one element, not shape {}", shape());
  return to_vector().front();
}

}  // namespace fsdp::nn
