#include "kernels/optimizers/optimizers.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

k::Update make_update(Bench& b) {
  const Tensor weight = b.random_floats(wide(b));
  const Tensor grad = b.random_floats(wide(b));
  return {weight, grad, b.random_floats({}), b.zeros(wide(b))};
}

Operation adamw(Bench& b) {
  const k::Update update = make_update(b);
  const Tensor mean = b.floats(wide(b));
  const Tensor variance = b.floats(wide(b));
  return {[=, &b] { k::adamw_step(b.backend, update, mean, variance, {.lr = 0.1}, 1); },
          {update.weight, mean, variance, update.copy},
          {update.weight, mean, variance, update.grad}};
}

Operation sgd(Bench& b) {
  const k::Update update = make_update(b);
  const Tensor velocity = b.random_floats(wide(b));
  return {[=, &b] { k::sgd_step(b.backend, update, velocity, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1}); },
          {update.weight, velocity, update.copy},
          {update.weight, velocity, update.grad}};
}

}  // namespace

std::vector<Check> optimizers_checks() { return {{"adamw", adamw}, {"sgd", sgd}}; }

}  // namespace fsdp::selftest
