// Decodes NF4. Half a block is a whole number of vectors on every target.
#include "kernels/nf4/calls.h"

HWY_BEFORE_NAMESPACE();
namespace fsdp::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats nf4_values(Words codes) {
  return hn::GatherIndex(FloatTag(), kNf4Values.data(), hn::BitCast(IntTag(), codes.v));
}

inline void run(const Context& context, const call::DecodeNf4& call) {
  for_rows(context, call.count, Nf4Block::kWeights, [=](int64_t index) {
    const Nf4Block& block = call.blocks[index];
    const Out y = call.y + index * Nf4Block::kWeights;
    for (int64_t i = 0; i < Nf4Block::kHalf; i += kLanes) {
      const Words pairs = hn::PromoteTo(WordTag(), load_raw(block.codes.data(), Whole{i}));
      store(y, Whole{i}, nf4_values(pairs & 15U) * block.absmax);
      store(y, Whole{i + Nf4Block::kHalf}, nf4_values(shift_right<4>(pairs)) * block.absmax);
    }
  });
}

}  // namespace
}  // namespace fsdp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
