// Rotary position embeddings.
#include "kernels/rope/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::Rotate& call) {
  const int64_t width = call.heads * 2 * call.pairs;
  if (call.angles == nullptr) {
    return copy_rows(context, {call.y, call.y_stride}, {call.x, call.x_stride}, call.tokens, width);
  }
  for_rows(context, call.tokens, width, [=](int64_t token) {
    const float* cosines = call.angles + token % call.length * 2 * call.pairs;
    for (int64_t column = 0; column < width; column += 2 * call.pairs) {
      const Out y = call.y + (token * call.y_stride + column);
      const In x = call.x + (token * call.x_stride + column);
      for_vectors(0, call.pairs, [&](auto at) {
        const Floats cosine = load(cosines, at);
        const Floats sine = load(cosines + call.pairs, at) * call.direction;
        const Floats a = load(x, at);
        const Floats b = load(x + call.pairs, at);
        store(y, at, a * cosine - b * sine);
        store(y + call.pairs, at, b * cosine + a * sine);
      });
    }
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
