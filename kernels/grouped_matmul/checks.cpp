#include "kernels/routing/checks.h"

#include "kernels/grouped_matmul/grouped_matmul.h"

namespace fsdp::selftest {
namespace {

/// Experts that halve the width, and the tokens' rows on both sides of them.
struct ExpertLayer {
  ExpertLayer(Bench& b, int64_t tokens)
      : routes(b, tokens),
        x(b.random({routes.rows, width(b)})),
        y(b.random({routes.rows, width(b) / 2})),
        weights(b.random({routes.experts, width(b) / 2, width(b)}, 0.05F)),
        flops(2 * static_cast<double>(y.numel() * width(b))) {}

  RandomRoutes routes;
  Tensor x, y, weights;
  double flops;
};

Operation grouped_forward(Bench& b, int64_t tokens) {
  const ExpertLayer e(b, tokens);
  return {[=, &b] { k::grouped_matmul(b.backend, e.y, e.x, e.weights, e.routes.offsets); }, {e.y}, {}, e.flops};
}

Operation grouped_input_grad(Bench& b) {
  const ExpertLayer e(b, b.rows);
  const auto enqueue = [=, &b] { k::grouped_matmul_backward_input(b.backend, e.x, e.y, e.weights, e.routes.offsets); };
  return {enqueue, {e.x}, {}, e.flops};
}

Operation grouped_weight_grad(Bench& b) {
  const ExpertLayer e(b, b.rows);
  const Tensor dw = b.floats(e.weights.shape());
  return {
      [=, &b] { k::grouped_matmul_backward_weights(b.backend, dw, e.y, e.x, e.routes.offsets); }, {dw}, {}, e.flops};
}

}  // namespace

std::vector<Check> grouped_matmul_checks() {
  return {{"grouped linear", [](Bench& b) { return grouped_forward(b, b.rows); }},
          {"grouped linear, one token", [](Bench& b) { return grouped_forward(b, 1); }},
          {"grouped input gradient", grouped_input_grad},
          {"grouped weight gradient", grouped_weight_grad}};
}

}  // namespace fsdp::selftest
