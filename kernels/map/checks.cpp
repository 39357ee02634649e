#include <array>

#include "kernels/map/map.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

Operation broadcast_product(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor column = b.random({b.rows, 1});
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::map(b.backend, y, k::Function::kMultiply, x, column); }, {y}, {x, column}};
}

/// Runs every function that a GPU computes with routines of its own, and each one's gradient.
Operation transcendental_functions(Bench& b) {
  using enum k::Function;
  static constexpr std::array kFunctions{kRsqrt, kExp, kLog, kSin, kCos, kTanh, kSoftplus, kPower};
  const Tensor x = b.random(narrow(b), 0.5F);
  k::map(b.backend, x, kMaximum, x, 0.125);
  const Tensor dy = b.random(narrow(b));
  std::vector<Tensor> outputs;
  outputs.reserve(2 * kFunctions.size());
  while (outputs.size() < 2 * kFunctions.size()) outputs.push_back(b.zeros(narrow(b)));
  const auto enqueue = [=, &b] {
    for (size_t i = 0; i < kFunctions.size(); ++i) {
      k::map(b.backend, outputs[2 * i], kFunctions[i], x, 1.5);
      k::map_backward(b.backend, outputs[2 * i + 1], kFunctions[i], k::Side::kA, dy, x, 1.5);
    }
  };
  return {enqueue, outputs, std::vector(3 * kFunctions.size(), x)};
}

Operation masked_choice(Bench& b) {
  const Tensor x = b.random(narrow(b));
  const Tensor ids = b.ids(width(b), 4);
  const Tensor mask = b.zeros_as(DType::kBool, ids.shape());
  const Tensor y = b.zeros(narrow(b));
  const auto enqueue = [=, &b] {
    k::map(b.backend, mask, k::Function::kLess, ids, 2.0);
    k::map(b.backend, y, k::Function::kWhere, x, -1.0, mask);
  };
  return {enqueue, {y}, {x}};
}

Operation transposed_copy(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor y = b.zeros({x.shape()[1], b.rows});
  return {[=, &b] { k::permute(b.backend, y, x, std::array{1, 0}); }, {y}, {x}};
}

}  // namespace

std::vector<Check> map_checks() {
  return {{"map with broadcasting", broadcast_product},
          {"map of exp, log and others", transcendental_functions},
          {"map with a mask", masked_choice},
          {"permute", transposed_copy}};
}

}  // namespace fsdp::selftest
