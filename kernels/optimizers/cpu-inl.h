// Optimizer steps, each a single pass over memory.
#include "kernels/optimizers/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/optimizers/math-inl.h"

/// Calls `rule(at, weight, grad)` for the new weights.
template <class Rule>
HWY_INLINE void update_weights(const Context& context, const call::Update& update, const Rule& rule) {
  const float factor = update.grad_factor != nullptr ? *update.grad_factor : 1;
  if (std::isnan(factor)) return;
  for_elements(context, update.numel, [=](auto at) {
    const Floats weight = rule(at, load(update.weight, at), load(update.grad, at) * factor);
    store(update.weight, at, weight);
    if (update.copy.data != nullptr) store(update.copy, at, weight);
  });
}

inline void run(const Context& context, const call::AdamWStep& call) {
  update_weights(context, call.update, [=](auto at, Floats weight, Floats grad) {
    Floats mean = load(call.mean, at);
    Floats variance = load(call.variance, at);
    const Floats updated = adamw(call, weight, grad, mean, variance);
    store(call.mean, at, mean);
    store(call.variance, at, variance);
    return updated;
  });
}

inline void run(const Context& context, const call::SgdStep& call) {
  update_weights(context, call.update, [=](auto at, Floats weight, Floats grad) {
    Floats velocity = call.velocity != nullptr ? load(call.velocity, at) : 0.0f;
    const Floats updated = sgd(call, weight, grad, velocity);
    if (call.velocity != nullptr) store(call.velocity, at, velocity);
    return updated;
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
