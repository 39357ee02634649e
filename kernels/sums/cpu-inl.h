// Sums whose order of addition does not depend on the number of threads.
#include "kernels/sums/calls.h"
#include "kernels/sums/clip.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Adds `term(0)` to `term(count - 1)`, each of which costs `elements`.
template <class Term>
HWY_INLINE void add_terms(const Context& context, ExactSum& total, int64_t count, int64_t elements, const Term& term) {
  context.parallel(count, elements, [&](Share share) {
    ExactSum part;
    for (int64_t index = share.begin; index < share.end; ++index) part.add(term(index));
    for (int word = 0; word < ExactSum::kWords; ++word) {
      std::atomic_ref(total.words[word]).fetch_add(part.words[word], std::memory_order_relaxed);
    }
  });
}

inline void run(const Context& context, const call::AddExactly& call) {
  add_terms(context, *call.total, call.numel, kLanes, [&](int64_t index) { return call.x[index]; });
}

inline void raise_to_largest(const Context& context, const call::AddToNorm& call) {
  context.parallel(call.numel, 1, [&](Share share) {
    uint32_t largest = 0;
    for (int64_t i = share.begin; i < share.end; ++i) largest = std::max(largest, math::magnitude_bits(call.x[i]));
    const std::atomic_ref word(call.total->words[0]);
    for (int64_t seen = word; seen < largest && !word.compare_exchange_weak(seen, largest);) {
    }
  });
}

inline void run(const Context& context, const call::AddToNorm& call) {
  if (call.kind == Norm::kMax) return raise_to_largest(context, call);
  add_terms(context, *call.total, ceil_div(call.numel, kSumBlock), kSumBlock, [&](int64_t block) {
    const float* x = call.x + block * kSumBlock;
    return sum_over(std::min(kSumBlock, call.numel - block * kSumBlock), [&](auto at) {
      const Floats value = load(x, at);
      return call.kind == Norm::kTwo ? value * value : abs(value);
    });
  });
}

inline void run(const Context& context, const call::Total& call) {
  ExactSum total;
  run(context, call::AddExactly{&total, call.x, call.numel});
  *call.y = static_cast<float>(total.value());
}

inline void run(const Context& /*context*/, const call::ClipFactor& call) { math::clip_factor(call); }

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
