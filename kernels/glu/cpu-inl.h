// Gated linear units.
#include "kernels/glu/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/glu/math-inl.h"

inline void run(const Context& context, const call::Glu& call) {
  const call::GluInputs in = call.in;
  for_rows(context, in.rows, in.columns, [=](int64_t row) {
    const Out y = call.y + row * in.columns;
    const In gate = in.gate + row * in.stride;
    const In up = in.up + row * in.stride;
    for_vectors(0, in.columns, [&](auto at) { store(y, at, glu(in.function, load(gate, at), load(up, at))); });
  });
}

inline void run(const Context& context, const call::GluBackward& call) {
  const call::GluInputs in = call.in;
  for_rows(context, in.rows, in.columns, [=](int64_t row) {
    const Out dgate = call.dgate + row * in.stride;
    const Out dup = call.dup + row * in.stride;
    const In dy = call.dy + row * in.columns;
    const In gate = in.gate + row * in.stride;
    const In up = in.up + row * in.stride;
    for_vectors(0, in.columns, [&](auto at) {
      const GluGradients gradients = glu_backward(in.function, load(dy, at), load(gate, at), load(up, at));
      store(dgate, at, gradients.gate);
      store(dup, at, gradients.up);
    });
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
