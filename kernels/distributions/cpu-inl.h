// Probabilities as logarithms.
#include "kernels/distributions/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::LogSoftmax& call) {
  for_rows(context, call.rows, call.columns, [=](int64_t row) {
    float* y = call.y + row * call.columns;
    const float* x = call.x + row * call.columns;
    Floats highest = -kInfinity;
    for_vectors(0, call.columns, [&](auto at) {
      const Floats logit = load(x, at) * call.factor - (call.shift != nullptr ? load(call.shift, at) : 0.0f);
      highest = max(highest, pad(at, logit, -kInfinity));
      store(y, at, logit);
    });
    const float peak = max_of_lanes(highest);
    const float log_sum = std::log(sum_over(call.columns, [&](auto at) { return exp(load(y, at) - peak); }));
    for_vectors(0, call.columns, [&](auto at) { store(y, at, load(y, at) - peak - log_sum); });
  });
}

inline void run(const Context& context, const call::LogSumExpColumns& call) {
  for_elements(context, call.columns, [=](auto at) {
    const auto term = [&](int64_t row) { return load(call.x + row * call.columns, at) * call.factor; };
    Floats peak = std::numeric_limits<float>::lowest();  // Finite, so that minus infinity less it is no NaN.
    for (int64_t row = 0; row < call.rows; ++row) peak = max(peak, term(row));
    VectorSum sum;
    for (int64_t row = 0; row < call.rows; ++row) sum.add(exp(term(row) - peak));
    const Floats total = sum.lanes();
    store(call.y, at, select(total <= 0.0f, -kInfinity, select(is_nan(total), total, peak + log(total))));
  });
}

inline void run(const Context& context, const call::SoftCrossEntropy& call) {
  for_rows(context, call.rows, call.columns, [=](int64_t row) {
    const float* log_p = call.log_p + row * call.columns;
    const float* log_q = call.log_q + row * call.columns;
    call.losses[row] = -sum_over(call.columns, [&](auto at) { return exp(load(log_q, at)) * load(log_p, at); });
  });
}

inline void run(const Context& context, const call::SoftCrossEntropyBackward& call) {
  for_elements(context, call.numel, [=, factor = call.factor * *call.dloss](auto at) {
    store(call.dx, at, (exp(load(call.log_p, at)) - exp(load(call.log_q, at))) * factor);
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
