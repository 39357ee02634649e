// Layer normalisation. A row stays in the first-level cache between the passes over it.
#include "kernels/layer_norm/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::LayerNorm& call) {
  for_rows(context, call.rows, call.columns, [=](int64_t row) {
    const Out y = call.y + row * call.columns;
    const In x = call.x + row * call.columns;
    const auto count = static_cast<float>(call.columns);
    const float mean = sum_over(call.columns, [&](auto at) { return load(x, at); }) / count;
    // About the mean, in a pass of its own: the mean of the squares less the square of the mean would cancel.
    const float squares = sum_over(call.columns, [&](auto at) {
      const Floats centred = load(x, at) - mean;
      return centred * centred;
    });
    const float inverse_deviation = 1 / std::sqrt(squares / count + call.epsilon);
    for_vectors(0, call.columns, [&](auto at) {
      store(y, at, fma((load(x, at) - mean) * inverse_deviation, load(call.weight, at), load(call.bias, at)));
    });
    call.statistics[2 * row] = mean;
    call.statistics[2 * row + 1] = inverse_deviation;
  });
}

/// With n the normalised row and g = dy * weight: dx = (g - mean(g) - n * mean(g * n)) * inverse_deviation.
inline void run(const Context& context, const call::LayerNormBackward& call) {
  const ColumnSums columns(context, call.rows, 2 * call.columns);
  columns.accumulate([=](int64_t row, float* dweight) {
    float* dbias = dweight + call.columns;
    const In dy = call.dy + row * call.columns;
    const In x = call.x + row * call.columns;
    const float mean = call.statistics[2 * row];
    const float inverse_deviation = call.statistics[2 * row + 1];
    VectorSum g_sum;
    VectorSum gn_sum;
    for_vectors(0, call.columns, [&](auto at) {
      const Floats normal = (load(x, at) - mean) * inverse_deviation;
      const Floats grad = load(dy, at);
      const Floats g = grad * load(call.weight, at);
      g_sum.add(g);
      gn_sum.add(g * normal);
      store(dweight, at, fma(grad, normal, load(dweight, at)));
      store(dbias, at, grad + load(dbias, at));
    });
    if (call.dx.data == nullptr) return;

    const Out dx = call.dx + row * call.columns;
    const float g_mean = g_sum.value() / static_cast<float>(call.columns);
    const float gn_mean = gn_sum.value() / static_cast<float>(call.columns);
    for_vectors(0, call.columns, [&](auto at) {
      const Floats normal = (load(x, at) - mean) * inverse_deviation;
      store(dx, at, fma(normal, -gn_mean, load(dy, at) * load(call.weight, at) - g_mean) * inverse_deviation);
    });
  });
  columns.write(call.dweight, 0, call.columns);
  columns.write(call.dbias, call.columns, call.columns);
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
