#include "kernels/selftest/bench.h"
#include "kernels/sums/sums.h"

namespace fsdp::selftest {
namespace {

Operation exact_sums(Bench& b) {
  const Tensor x = b.random_floats(narrow(b));
  const Tensor exact = k::make_exact_total(b.backend);
  const Tensor rounded = b.floats({});
  const auto enqueue = [=, &b] {
    k::add_exactly(b.backend, exact, x);
    k::total(b.backend, rounded, x);
  };
  return {enqueue, {exact, rounded}, {x, x}};
}

Operation gradient_norm(Bench& b) {
  const Tensor grad = b.random_floats(wide(b));
  const Tensor squares = k::make_exact_total(b.backend);
  const Tensor norm = b.floats({});
  const Tensor factor = b.floats({});
  const auto enqueue = [=, &b] {
    k::add_to_norm(b.backend, squares, grad);
    k::clip_factor(b.backend, norm, factor, squares, 1);
  };
  return {enqueue, {norm, factor}, {grad}};
}

}  // namespace

std::vector<Check> sums_checks() { return {{"exact sums", exact_sums, true}, {"gradient norm", gradient_norm, true}}; }

}  // namespace fsdp::selftest
