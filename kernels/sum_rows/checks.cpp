#include "kernels/selftest/bench.h"
#include "kernels/sum_rows/sum_rows.h"

namespace fsdp::selftest {
namespace {

Operation sum_rows(Bench& b) {
  const Tensor x = b.random(wide(b));
  const Tensor y = b.floats({x.shape().columns()});
  return {[=, &b] { k::sum_rows(b.backend, y, x); }, {y}, {x}};
}

}  // namespace

std::vector<Check> sum_rows_checks() { return {{"sum_rows", sum_rows}}; }

}  // namespace fsdp::selftest
