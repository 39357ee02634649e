#include "kernels/routing/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// A counting sort. Each offset starts as the end of its expert's rows, and moves down as they are handed out.
inline void run(const Context& /*context*/, const call::SortChoices& call) {
  std::fill_n(call.offsets, call.experts, 0);
  for (int64_t choice = 0; choice < call.count; ++choice) ++call.offsets[call.expert_of(choice)];
  int32_t end = 0;
  for (int32_t expert = 0; expert < call.experts; ++expert) {
    call.counts[expert] = static_cast<float>(call.offsets[expert]);
    end += call.offsets[expert];
    call.offsets[expert] = end;
  }
  call.offsets[call.experts] = end;
  for (int64_t choice = call.count; choice-- > 0;) call.positions[choice] = --call.offsets[call.expert_of(choice)];
}

inline void run(const Context& context, const call::DispatchRows& call) {
  const call::TokenRows map = call.map;
  for_rows(context, map.tokens * map.per_token, map.columns, [=](int64_t choice) {
    const In x = call.x + choice / map.per_token * map.columns;
    scale_span(call.rows + map.start(choice), x, map.columns, map.weight(choice));
  });
}

inline void run(const Context& context, const call::CombineRows& call) {
  const call::TokenRows map = call.map;
  for_rows(context, map.tokens, map.per_token * map.columns, [=](int64_t token) {
    const Out y = call.y + token * map.columns;
    for_vectors(0, map.columns, [&](auto at) {
      Floats sum = 0.0F;
      for (int64_t choice = token * map.per_token; choice < (token + 1) * map.per_token; ++choice) {
        sum = fma(load(call.rows + map.start(choice), at), map.weight(choice), sum);
      }
      store(y, at, sum);
    });
  });
}

inline void run(const Context& context, const call::CombineRowsBackwardWeights& call) {
  const call::TokenRows map = call.map;
  for_rows(context, map.tokens * map.per_token, map.columns, [=](int64_t choice) {
    const In dy = call.dy + choice / map.per_token * map.columns;
    store(call.dweights, Part{choice, 1}, dot_product(dy, call.rows + map.start(choice), map.columns));
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
