#include "kernels/delta_rule/workspace.h"

#include <utility>

#include "kernels/cpu/context.h"

namespace fsdp::kernels {

int64_t cpu::DeltaScratch::bytes(const Context& context) const {
  return context.workers(items(), cost()) * floats() * kFloatBytes;
}

cuda::delta::Arrays::Arrays(const call::DeltaRuleInputs& in, Pass pass, std::byte* memory) {
  const auto take_floats = [&](int64_t count) {
    const int64_t offset = std::exchange(bytes, bytes + in_blocks({count * kFloatBytes}));
    return memory != nullptr ? reinterpret_cast<float*>(memory + offset) : nullptr;
  };
  const auto take = [&](int64_t heads, int64_t rows, int64_t columns) {
    const int64_t strips = ceil_div(columns, call::kDeltaChunk);
    return Array{take_floats(heads * strips * rows * call::kDeltaChunk), rows, static_cast<int>(strips)};
  };
  const int64_t tokens = in.sequences.tokens();
  directions = take(2 * in.key_heads, tokens, in.key_size);
  norm_factors = take_floats(tokens * 2 * in.key_heads);
  if (pass == Pass::kStep) return;

  squares = take(in.value_heads, tokens, kSquares * call::kDeltaChunk);
  from_start = take_floats(tokens * in.value_heads);
  if (pass == Pass::kForward) return;

  const int64_t state_rows = round_up(tokens, call::kDeltaChunk) * directions.strips;
  for (Array* array : {&states, &dstates}) *array = take(in.value_heads, state_rows, in.value_size);
  for (Array* array : {&updates, &dresiduals}) *array = take(in.value_heads, tokens, in.value_size);
  for (Array* array : {&dqueries, &dkeys}) *array = take(in.value_heads, tokens, in.key_size);
}

namespace call {

int64_t DeltaRule::cpu_workspace(const cpu::Context& context) const {
  return cpu::DeltaScratch::forward(in).bytes(context);
}

int64_t DeltaRuleStep::cpu_workspace(const cpu::Context& context) const {
  return cpu::DeltaScratch::step(in).bytes(context);
}

int64_t DeltaRuleBackward::cpu_workspace(const cpu::Context& context) const {
  return cpu::DeltaScratch::backward(in).bytes(context);
}

int64_t DeltaRule::cuda_workspace() const { return cuda::delta::Arrays(in, cuda::delta::Pass::kForward).bytes; }

int64_t DeltaRuleStep::cuda_workspace() const { return cuda::delta::Arrays(in, cuda::delta::Pass::kStep).bytes; }

int64_t DeltaRuleBackward::cuda_workspace() const {
  return cuda::delta::Arrays(in, cuda::delta::Pass::kBackward).bytes;
}

}  // namespace call
}  // namespace fsdp::kernels
