// Normalisation by the root mean square. A row stays in the first-level cache between the passes over it.
#include "kernels/rms_norm/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::RmsNorm& call) {
  for_rows(context, call.rows, call.columns, [=](int64_t row) {
    const Out y = call.y + row * call.columns;
    const In x = call.x + row * call.columns;
    const float squares = sum_over(call.columns, [&](auto at) {
      const Floats value = load(x, at);
      return value * value;
    });
    const float inverse_rms = 1 / std::sqrt(squares / static_cast<float>(call.columns) + call.epsilon);
    for_vectors(0, call.columns,
                [&](auto at) { store(y, at, load(x, at) * inverse_rms * (load(call.weight, at) + call.offset)); });
    call.inverse_rms[row] = inverse_rms;
  });
}

/// With n the normalised row and g = dy * (weight + offset): dx = (g - n * mean(g * n)) * inverse_rms.
inline void run(const Context& context, const call::RmsNormBackward& call) {
  const ColumnSums columns(context, call.rows, call.columns);
  columns.accumulate([=](int64_t row, float* dweight) {
    const In dy = call.dy + row * call.columns;
    const In x = call.x + row * call.columns;
    const float inverse_rms = call.inverse_rms[row];
    const float gn_sum = sum_over(call.columns, [&](auto at) {
      const Floats term = load(dy, at) * (load(x, at) * inverse_rms);
      store(dweight, at, load(dweight, at) + term);
      return term * (load(call.weight, at) + call.offset);
    });
    if (call.dx.data == nullptr) return;

    const Out dx = call.dx + row * call.columns;
    const float gn_mean = gn_sum / static_cast<float>(call.columns);
    for_vectors(0, call.columns, [&](auto at) {
      store(
          dx, at,
          fma(load(x, at) * inverse_rms, -gn_mean, load(dy, at) * (load(call.weight, at) + call.offset)) * inverse_rms);
    });
  });
  columns.write(call.dweight, 0, call.columns);
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
