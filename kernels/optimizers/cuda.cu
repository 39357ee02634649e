// Clipping, the update and the cast in one pass, with a thread for each pack.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/run.h"
#include "kernels/math/scalar.h"
#include "kernels/optimizers/calls.h"

namespace fsdp::kernels::math {
#include "kernels/optimizers/math-inl.h"
}  // namespace fsdp::kernels::math

namespace fsdp::kernels::cuda {
namespace {

/// What both optimizers read and write.
struct Step {
  FSDP_DEVICE explicit Step(const call::Update& c)
      : at(thread_index() * kFloatWidth),
        left(c.numel - at),
        weight(load(c.weight + at, left)),
        unscaled_grad(load(c.grad + at, left)),
        factor(c.grad_factor != nullptr ? *c.grad_factor : 1) {}

  FSDP_DEVICE bool skipped() const { return left <= 0 || isnan(factor); }
  FSDP_DEVICE float grad(int i) const { return unscaled_grad[i] * factor; }

  FSDP_DEVICE void finish(const call::Update& c, const Floats<kFloatWidth>& updated) const {
    store(c.weight + at, left, updated);
    if (c.copy.data != nullptr) store(c.copy, at, left, updated);
  }

  int64_t at, left;
  Pack<float> weight, unscaled_grad;
  float factor;
};

FSDP_KERNEL adamw_step(call::AdamWStep c) {
  const Step step(c.update);
  Floats<kFloatWidth> mean = widen(load(c.mean + step.at, step.left));
  Floats<kFloatWidth> variance = widen(load(c.variance + step.at, step.left));
  if (step.skipped()) return;
  const auto updated = [&](int i) { return math::adamw(c, step.weight[i], step.grad(i), mean[i], variance[i]); };
  step.finish(c.update, generate<kFloatWidth>(updated));
  store(c.mean + step.at, step.left, mean);
  store(c.variance + step.at, step.left, variance);
}

FSDP_KERNEL sgd_step(call::SgdStep c) {
  const Step step(c.update);
  Floats<kFloatWidth> velocity{};
  if (c.velocity != nullptr) velocity = widen(load(c.velocity + step.at, step.left));
  if (step.skipped()) return;
  const auto updated = [&](int i) { return math::sgd(c, step.weight[i], step.grad(i), velocity[i]); };
  step.finish(c.update, generate<kFloatWidth>(updated));
  if (c.velocity != nullptr) store(c.velocity + step.at, step.left, velocity);
}

}  // namespace

void run(const Queue& queue, const call::AdamWStep& c) {
  launch_threads(adamw_step, packs_in(c.update.numel), queue, c);
}

void run(const Queue& queue, const call::SgdStep& c) { launch_threads(sgd_step, packs_in(c.update.numel), queue, c); }

void load_optimizers(KernelTable& table) {
  add_kernels(table, call::OptimizersCalls());
  preload(adamw_step, sgd_step);
}

}  // namespace fsdp::kernels::cuda
