// Rotary position embeddings.
#include "kernels/rope/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

inline void run(const Context& context, const call::Rotate& call) {
  const int64_t width = call.heads * call.head_size;
  for_rows(context, call.tokens, width, [=](int64_t token) {
    const float* cosines = call.angles + token % call.positions * 2 * call.pairs;
    for (int64_t column = 0; column < width; column += call.head_size) {
      const Out y = call.y + (token * width + column);
      const In x = call.x + (token * width + column);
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
