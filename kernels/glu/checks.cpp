#include "kernels/glu/glu.h"
#include "kernels/selftest/bench.h"

namespace fsdp::selftest {
namespace {

template <Gate kFunction>
Operation glu(Bench& b) {
  const k::GateAndUp x{b.random(wide(b)), b.random(wide(b))};
  const Tensor y = b.zeros(wide(b));
  return {[=, &b] { k::glu(b.backend, y, x, kFunction); }, {y}, {x.gate, x.up}};
}

/// Both factors are in one tensor here.
template <Gate kFunction>
Operation glu_backward(Bench& b) {
  const Tensor dy = b.random(wide(b));
  const Tensor x = b.random(wide(b).with(-1, 2 * wide(b).columns()));
  const Tensor dx = b.zeros(x.shape());
  return {[=, &b] { k::glu_backward(b.backend, {dx}, dy, {x}, kFunction); }, {dx}, {dy, x}};
}

}  // namespace

std::vector<Check> glu_checks() {
  return {{"swiglu", glu<Gate::kSilu>},
          {"swiglu backward", glu_backward<Gate::kSilu>},
          {"geglu", glu<Gate::kGeluTanh>},
          {"geglu backward", glu_backward<Gate::kGeluTanh>}};
}

}  // namespace fsdp::selftest
