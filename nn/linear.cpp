// The linear operation, alone and with what a GPU can do in its matmul's epilogue.
#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// The backward pass of a projection whose first inputs are x, the weight and the bias.
struct ProjectionBackward {
  void to_input_and_weight(const Gradients& d, const Tensor& dy) const {
    if (d.wanted(0)) {
      kernels::matmul(d.backend, d.of(0), dy, passing_cast(d.context, weight, dy.dtype()), {.transpose_b = !out_in});
    }
    if (d.wanted(1)) kernels::matmul(d.backend, d.of(1), out_in ? dy : x, out_in ? x : dy, {.transpose_a = true});
  }

  void operator()(const Gradients& d) const {
    to_input_and_weight(d, d.of_output);
    if (d.wanted(2)) kernels::sum_rows(d.backend, d.of(2), d.of_output);
  }

  Tensor x;  // Only the weight's gradient needs it, so a frozen layer leaves it undefined.
  Tensor weight;
  bool out_in;
};

/// The operands of a linear operation, checked and cast.
struct Projection {
  Projection(const Variable& x, const Variable& weight, const Variable& bias, WeightLayout layout)
      : out_in(layout == WeightLayout::kOutIn) {
    require(weight.shape().dims() == 2 && x.shape().dims() >= 1 && x.shape()[-1] == weight.shape()[out_in ? 1 : 0],
            "linear cannot apply a weight of shape {} to an input of shape {}", weight.shape(), x.shape());
    in = Weighted::cast("linear", x, weight, bias);
  }

  Shape shape() const { return in.x.shape().with(-1, in.weight.shape()[out_in ? 0 : 1]); }
  Tensor empty_result() const { return in.x.context().empty(shape(), in.x.dtype()); }

  Tensor forward(kernels::MatmulOptions epilogue = {}) const {
    Context& context = in.x.context();
    Tensor y = empty_result();
    epilogue.transpose_b = out_in;
    epilogue.bias = passing_cast(context, value_of(in.bias), y.dtype());
    kernels::matmul(context.backend(), y, value_of(in.x), passing_cast(context, value_of(in.weight), y.dtype()),
                    epilogue);
    return y;
  }

  ProjectionBackward backward() const {
    return {in.weight.requires_grad() ? value_of(in.x) : Tensor(), value_of(in.weight), out_in};
  }

  Variable apply() const { return record(forward(), {in.x, in.weight, in.bias}, backward()); }

  bool out_in;
  Weighted in;
};

}  // namespace

Variable linear(const Variable& x, const Variable& weight, const Variable& bias, WeightLayout layout) {
  return Projection(x, weight, bias, layout).apply();
}

Variable linear_add(const Variable& residual, const Variable& x, const Variable& weight, const Variable& bias,
                    WeightLayout layout) {
  const Projection p(x, weight, bias, layout);
  // Under Autocast the residual stream may be wider than the product.
  if (residual.dtype() != p.in.x.dtype() || residual.shape() != p.shape()) return residual + p.apply();
  return record(p.forward({.residual = value_of(residual)}), {p.in.x, p.in.weight, p.in.bias, residual},
                [backward = p.backward()](const Gradients& d) {
                  backward(d);
                  d.give(3, d.of_output);
                });
}

Variable linear_activate(Activation activation, const Variable& x, const Variable& weight, const Variable& bias,
                         WeightLayout layout) {
  const Projection p(x, weight, bias, layout);
  // ReLU's own backward pass needs only its result, and so keeps less memory.
  if (activation == Activation::kRelu) return relu(p.apply());
  const Tensor y = p.empty_result();
  const Tensor projected = p.forward({.activated = y, .activation = activation});
  return record(y, {p.in.x, p.in.weight, p.in.bias},
                [backward = p.backward(), projected, activation](const Gradients& d) {
                  // Nothing else can see the projection, so its gradient replaces it.
                  kernels::activate_backward(d.backend, projected, d.of_output, projected, activation, d.of(2));
                  backward.to_input_and_weight(d, projected);
                });
}

}  // namespace fsdp::nn
