#include "kernels/routing/checks.h"

#include "kernels/map/map.h"
#include "kernels/routing/routing.h"

namespace fsdp::selftest {

RandomRoutes::RandomRoutes(Bench& b, int64_t tokens)
    : experts(std::clamp<int64_t>(b.rows / 16, 3, 128)),
      per_token(std::min<int64_t>(experts - 1, 8)),
      rows(tokens * per_token),
      choices(b.ids(rows, experts)),
      positions(b.zeros_as(DType::kInt32, {tokens, per_token})),
      offsets(b.zeros_as(DType::kInt32, {experts + 1})),
      counts(b.floats({experts})) {
  k::sort_choices(b.backend, positions, offsets, counts, choices);
}

namespace {

/// Outputs are compared as floats.
Operation sort_choices(Bench& b) {
  const RandomRoutes r(b, b.rows);
  const Tensor positions = b.floats(r.positions.shape());
  const auto enqueue = [=, &b] {
    k::sort_choices(b.backend, r.positions, r.offsets, r.counts, r.choices);
    k::map(b.backend, positions, k::Function::kIdentity, r.positions);
  };
  return {enqueue, {positions, r.counts}, {r.choices}};
}

Operation dispatch_rows(Bench& b) {
  const RandomRoutes r(b, b.rows);
  const Tensor x = b.random(narrow(b));
  const Tensor rows = b.zeros({r.rows, width(b)});
  return {[=, &b] { k::dispatch_rows(b.backend, rows, x, r.positions); }, {rows}, {x}};
}

Operation combine_rows(Bench& b) {
  const RandomRoutes r(b, b.rows);
  const Tensor rows = b.random({r.rows, width(b)});
  const Tensor weights = b.random_floats(r.positions.shape());
  const Tensor y = b.zeros(narrow(b));
  return {[=, &b] { k::combine_rows(b.backend, y, rows, r.positions, weights); }, {y}, {rows}};
}

Operation combine_rows_backward(Bench& b) {
  const RandomRoutes r(b, b.rows);
  const Tensor rows = b.random({r.rows, width(b)});
  const Tensor weights = b.random_floats(r.positions.shape());
  const Tensor dy = b.random(narrow(b));
  const Tensor drows = b.zeros(rows.shape());
  const Tensor dweights = b.floats(weights.shape());
  const auto enqueue = [=, &b] {
    k::dispatch_rows(b.backend, drows, dy, r.positions, weights);
    k::combine_rows_backward_weights(b.backend, dweights, dy, rows, r.positions);
  };
  return {enqueue, {drows, dweights}, {dy, rows}};
}

}  // namespace

std::vector<Check> routing_checks() {
  return {{"sort by expert", sort_choices, true},
          {"dispatch to experts", dispatch_rows},
          {"combine experts", combine_rows},
          {"combine experts backward", combine_rows_backward}};
}

}  // namespace fsdp::selftest
