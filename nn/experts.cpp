#include "fsdp/nn/experts.h"

#include <algorithm>

#include "fsdp/nn/functional.h"
#include "fsdp/nn/math.h"
#include "kernels/grouped_matmul/grouped_matmul.h"
#include "kernels/routing/routing.h"
#include "nn/weighted.h"
#include "runtime/check.h"

namespace fsdp::nn {
namespace {

void require_routed_rows(std::string_view operation, const Variable& rows, const Routes& routes) {
  const int64_t count = routes.positions().shape().numel();
  require(rows.shape().dims() == 2 && rows.shape()[0] == count,
          "{} needs a matrix with a row for each of the {} choices, as dispatch makes it, not shape {}", operation,
          count, rows.shape());
}

/// x is in the dtype of the product.
Variable multiply_by_experts(const Variable& x, const Variable& weights, const Routes& routes) {
  Context& context = x.context();
  const Tensor offsets = value_of(routes.offsets());
  Tensor y = context.empty(x.shape().with(-1, weights.shape()[1]), x.dtype());
  kernels::grouped_matmul(context.backend(), y, value_of(x), passing_cast(context, value_of(weights), x.dtype()),
                          offsets);
  // Only the weights' gradient needs the input, so frozen experts do not keep it.
  const Tensor input = weights.requires_grad() ? value_of(x) : Tensor();
  return record(std::move(y), {x, weights}, [input, w = value_of(weights), offsets](const Gradients& d) {
    const Tensor& dy = d.of_output;
    if (d.wanted(0)) {
      kernels::grouped_matmul_backward_input(d.backend, d.of(0), dy, passing_cast(d.context, w, dy.dtype()), offsets);
    }
    if (d.wanted(1)) kernels::grouped_matmul_backward_weights(d.backend, d.of(1), dy, input, offsets);
  });
}

/// Returns one row of every routing, as [layers, experts].
Variable row_of_routings(std::string_view operation, const std::vector<Variable>& routings, int64_t row) {
  require(!routings.empty(), "{} needs the routing of at least one layer", operation);
  const int64_t experts = routings.front().shape().columns();
  for (const Variable& routing : routings) {
    require(routing.shape() == Shape{2, experts} && routing.dtype() == DType::kFloat32,
            "{} needs routings as MixtureOfExperts returns them, all fp32 of [2, {}], not {} of {}", operation, experts,
            routing.dtype(), routing.shape());
  }
  return slice(reshape(concatenate(routings), {std::ssize(routings), 2 * experts}), row * experts, experts, 1);
}

Variable counts_in(std::string_view operation, const std::vector<Variable>& routings) {
  return detach(row_of_routings(operation, routings, 0));
}

}  // namespace

Routes::Routes(const Variable& scores, int64_t per_token) {
  require(scores.shape().dims() >= 1 && per_token >= 1 && per_token <= scores.shape()[-1],
          "a token cannot choose {} expert(s) from scores of shape {}", per_token, scores.shape());
  const Selected chosen = topk(scores, per_token);
  Context& context = scores.context();
  const int64_t experts = scores.shape()[-1];
  scores_ = chosen.values;
  experts_ = chosen.indices;
  counts_ = make_variable(context, context.empty({experts}, DType::kFloat32));
  positions_ = make_variable(context, context.empty(experts_.shape(), DType::kInt32));
  offsets_ = make_variable(context, context.empty({experts + 1}, DType::kInt32));
  kernels::sort_choices(context.backend(), value_of(positions_), value_of(offsets_), value_of(counts_),
                        value_of(experts_));
}

Variable dispatch(const Variable& x, const Routes& routes) {
  const Tensor positions = value_of(routes.positions());
  require(x.shape().dims() >= 1 && x.shape().with(-1, positions.shape()[-1]) == positions.shape(),
          "dispatch cannot route an input of shape {} by choices of shape {}. Only their last extents may differ",
          x.shape(), positions.shape());
  Tensor rows = x.context().empty({positions.numel(), x.shape()[-1]}, x.dtype());
  kernels::dispatch_rows(x.context().backend(), rows, value_of(x), positions);
  return record(std::move(rows), {x, routes.positions()},
                [positions](const Gradients& d) { kernels::combine_rows(d.backend, d.of(0), d.of_output, positions); });
}

Variable grouped_linear(const Variable& rows, const Variable& weights, const Routes& routes) {
  require_routed_rows("grouped_linear", rows, routes);
  const int64_t experts = routes.counts().shape().numel();
  require(weights.shape().dims() == 3 && weights.shape()[0] == experts && weights.shape()[2] == rows.shape()[1],
          "grouped_linear needs weights of shape [{}, outputs, {}], not {}", experts, rows.shape()[1], weights.shape());
  const Weighted in = Weighted::cast("grouped_linear", rows, weights, {});
  // Narrowing fp32 weights would read every expert's, so the few rows of decoding are widened instead.
  const DType product = rows.shape()[0] < experts ? in.weight.dtype() : in.x.dtype();
  return cast(multiply_by_experts(cast(in.x, product), in.weight, routes), in.x.dtype());
}

Variable combine(const Variable& rows, const Variable& weights, const Routes& routes) {
  require_routed_rows("combine", rows, routes);
  const Tensor positions = value_of(routes.positions());
  require(weights.shape() == positions.shape(), "combine needs a weight for each choice, in shape {}, not {}",
          positions.shape(), weights.shape());
  const Variable wide = cast(weights, DType::kFloat32);
  Tensor y = rows.context().empty(positions.shape().with(-1, rows.shape()[1]), rows.dtype());
  kernels::combine_rows(rows.context().backend(), y, value_of(rows), positions, value_of(wide));
  const Tensor terms = wide.requires_grad() ? value_of(rows) : Tensor();
  return record(std::move(y), {rows, wide}, [terms, factors = value_of(wide), positions](const Gradients& d) {
    if (d.wanted(0)) kernels::dispatch_rows(d.backend, d.of(0), d.of_output, positions, factors);
    if (d.wanted(1)) kernels::combine_rows_backward_weights(d.backend, d.of(1), d.of_output, terms, positions);
  });
}

MixtureOfExperts::MixtureOfExperts(const ExpertOptions& options) : options_(options) {
  require(options.width >= 1 && options.hidden_width >= 1,
          "a mixture of experts needs widths of at least 1, not {} and {}", options.width, options.hidden_width);
  require(options.per_token >= 1 && options.per_token <= options.experts,
          "a token cannot choose {} of {} experts. Let it choose at least one, and at most all", options.per_token,
          options.experts);
  const int64_t experts = options.experts;
  router = add_parameter("gate.weight", {experts, options.width}, options.init);
  gate_up = add_parameter("experts.gate_up_proj", {experts, 2 * options.hidden_width, options.width}, options.init);
  down = add_parameter("experts.down_proj", {experts, options.width, options.hidden_width}, options.init);
}

std::pair<Variable, Variable> MixtureOfExperts::forward(const Variable& x) const {
  // Casting comes first, since dispatch makes several copies of each token.
  const Variable tokens = Weighted::cast("MixtureOfExperts", x, router, {}).x;
  const Variable probabilities = softmax(cast(linear(tokens, router), DType::kFloat32), -1);
  const Routes routes(probabilities, options_.per_token);
  const Variable totals = sum(reshape(probabilities, {x.shape().rows(), options_.experts}), 0);
  const Variable routing = reshape(concatenate(routes.counts(), totals), {2, options_.experts});

  const Variable weights = options_.normalize ? routes.scores() / sum(routes.scores(), -1, true) : routes.scores();
  const Variable hidden = glu(grouped_linear(dispatch(tokens, routes), gate_up, routes), options_.gate);
  return {combine(grouped_linear(hidden, down, routes), weights, routes), routing};
}

Variable balancing_loss(const std::vector<Variable>& routings, int64_t tokens) {
  require(tokens >= 0, "balancing_loss cannot take a batch of {} tokens", tokens);
  const Variable counts = sum(counts_in("balancing_loss", routings), 0);
  const Variable probabilities = sum(row_of_routings("balancing_loss", routings, 1), 0);
  const auto rows = static_cast<double>(std::max<int64_t>(tokens * std::ssize(routings), 1));
  return sum(counts * probabilities) * (static_cast<double>(counts.shape().numel()) / rows / rows);
}

Variable busiest_load(const std::vector<Variable>& routings) {
  const Variable counts = counts_in("busiest_load", routings);
  return mean(max(counts, 1).values * static_cast<double>(counts.shape()[1]) / clamp_min(sum(counts, 1), 1));
}

Variable idle_share(const std::vector<Variable>& routings) { return mean(eq(counts_in("idle_share", routings), 0)); }

}  // namespace fsdp::nn
