#include "kernels/axis/axis.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

constexpr int64_t kPicks = 4;

Operation sums_along_both_dimensions(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor down = b.floats({x.shape()[1]});
  const Tensor across = b.zeros({b.rows});
  const auto enqueue = [=, &b] {
    k::sum_along(b.backend, down, x, 0);
    k::sum_along(b.backend, across, x, 1, 16);
  };
  return {enqueue, {down, across}, {x, x}};
}

Operation top_k_and_gather(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor indices = b.zeros_as(DType::kInt32, {b.rows, kPicks});
  const Tensor y = b.zeros(indices.shape());
  const auto enqueue = [=, &b] {
    k::top_k(b.backend, indices, x, 1, true);
    k::gather_elements(b.backend, y, x, indices, 1);
  };
  return {enqueue, {y}, {x}};
}

Operation scattered_sums(Bench& b) {
  const Tensor x = b.random({b.rows, kPicks});
  const Tensor index = b.ids(x.numel(), 8).reshape(x.shape());
  const Tensor y = b.floats({b.rows, 8});
  return {[=, &b] { k::scatter_add(b.backend, y, x, index, 1); }, {y}, {x, index}};
}

}  // namespace

std::vector<Check> axis_checks() {
  return {{"sum_along", sums_along_both_dimensions},
          {"top_k and gather_elements", top_k_and_gather},
          {"scatter_add", scattered_sums}};
}

}  // namespace fsdp::selftest
