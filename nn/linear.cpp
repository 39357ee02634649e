// The linear operation, alone and with what a GPU can do in its matmul's epilogue.
#include "fsdp/nn/functional.h"
#include "nn/autograd.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

/// The inputs of a projection, as its operation numbers them.
enum ProjectionInput : uint8_t { kX, kWeight, kBias, kThinX, kThinWeight, kResidual };

/// What backward keeps of a product of an input and a weight.
struct SavedProduct {
  SavedProduct(const Weighted& in, bool is_out_in)
      : x(in.weight.requires_grad() ? value_of(in.x) : Tensor()), weight(value_of(in.weight)), out_in(is_out_in) {}

  /// The weight is the input after `input`.
  void backward(const Gradients& d, const Tensor& dy, int input) const {
    if (d.wanted(input)) {
      kernels::matmul(d.backend, d.of(input), dy, passing_cast(d.context, weight, dy.dtype()),
                      {.transpose_b = !out_in});
    }
    if (d.wanted(input + 1))
      kernels::matmul(d.backend, d.of(input + 1), out_in ? dy : x, out_in ? x : dy, {.transpose_a = true});
  }

  Tensor x;  // Only the weight's gradient needs it, so a frozen layer leaves it undefined.
  Tensor weight;
  bool out_in;
};

/// The operands of a linear operation, checked and cast.
struct Projection {
  Projection(const Variable& x, const Variable& weight, const Variable& bias, WeightLayout layout,
             const LowRank& low_rank = {})
      : out_in(layout == WeightLayout::kOutIn) {
    require(weight.shape().dims() == 2 && x.shape().dims() >= 1 && x.shape()[-1] == weight.shape()[out_in ? 1 : 0],
            "linear cannot apply a weight of shape {} to an input of shape {}", weight.shape(), x.shape());
    in = Weighted::cast("linear", x, weight, bias);
    thin = in.cast_beside(low_rank);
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
    if (thin.x.defined()) {
      kernels::matmul(context.backend(), {y, kernels::Write::kAdd}, value_of(thin.x),
                      passing_cast(context, value_of(thin.weight), y.dtype()), {.transpose_b = true});
    }
    return y;
  }

  /// The residual may be undefined.
  Variable apply(const Variable& residual = {}) const {
    return record(forward({.residual = value_of(residual)}), {in.x, in.weight, in.bias, thin.x, thin.weight, residual},
                  [whole = SavedProduct(in, out_in), low_rank = SavedProduct(thin, true)](const Gradients& d) {
                    whole.backward(d, d.of_output, kX);
                    low_rank.backward(d, d.of_output, kThinX);
                    if (d.wanted(kBias)) kernels::sum_rows(d.backend, d.of(kBias), d.of_output);
                    d.give(kResidual, d.of_output);
                  });
  }

  bool out_in;
  Weighted in, thin;
};

}  // namespace

Variable linear(const Variable& x, const Variable& weight, const Variable& bias, WeightLayout layout,
                const LowRank& low_rank) {
  return Projection(x, weight, bias, layout, low_rank).apply();
}

Variable linear_add(const Variable& residual, const Variable& x, const Variable& weight, const Variable& bias,
                    WeightLayout layout, const LowRank& low_rank) {
  const Projection p(x, weight, bias, layout, low_rank);
  // Under Autocast the residual stream may be wider than the product.
  return residual.dtype() == p.in.x.dtype() && residual.shape() == p.shape() ? p.apply(residual) : residual + p.apply();
}

Variable linear_activate(Activation activation, const Variable& x, const Variable& weight, const Variable& bias,
                         WeightLayout layout) {
  const Projection p(x, weight, bias, layout);
  // ReLU's own backward pass needs only its result, and so keeps less memory.
  if (activation == Activation::kRelu) return relu(p.apply());
  const Tensor y = p.empty_result();
  const Tensor projected = p.forward({.activated = y, .activation = activation});
  return record(y, {p.in.x, p.in.weight, p.in.bias},
                [product = SavedProduct(p.in, p.out_in), projected, activation](const Gradients& d) {
                  // Nothing else can see the projection, so its gradient replaces it.
                  kernels::activate_backward(d.backend, projected, d.of_output, projected, activation, d.of(kBias));
                  product.backward(d, projected, kX);
                });
}

}  // namespace fsdp::nn
