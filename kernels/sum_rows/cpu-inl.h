// The sum of the rows of a matrix, in an order that does not depend on the number of threads.
#include "kernels/sum_rows/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::SumRows& call) {
  const ColumnSums columns(context, call.rows, call.columns);
  columns.accumulate([=](int64_t row, float* sums) {
    const In x = call.x + row * call.columns;
    for_vectors(0, call.columns, [&](auto at) { store(sums, at, load(sums, at) + load(x, at)); });
  });
  columns.write(call.y, 0, call.columns);
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
