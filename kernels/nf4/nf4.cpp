#include "kernels/nf4/nf4.h"

#include <algorithm>
#include <cmath>

#include "kernels/nf4/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

Nf4Block encode_block(const std::array<float, Nf4Block::kWeights>& weights) {
  // The inverse of anything smaller would overflow.
  constexpr float kLeastScale = 1e-38F;
  Nf4Block block{};
  for (const float weight : weights) block.absmax = std::max(block.absmax, std::abs(weight));
  const float inverse = 1 / std::max(block.absmax, kLeastScale);

  // A code is the count of the midpoints below its weight, which needs no branch and so is vectorised.
  std::array<int32_t, Nf4Block::kWeights> codes{};
  for (size_t code = 1; code < kNf4Values.size(); ++code) {
    const float midpoint = (kNf4Values[code - 1] + kNf4Values[code]) / 2;
    for (size_t i = 0; i < codes.size(); ++i) codes[i] += weights[i] * inverse > midpoint ? 1 : 0;
  }
  for (int i = 0; i < Nf4Block::kHalf; ++i) {
    block.codes[i] = static_cast<uint8_t>(codes[i] | codes[i + Nf4Block::kHalf] << 4);
  }
  return block;
}

}  // namespace

void decode_nf4(Executor on, const Tensor& y, const Tensor& blocks) {
  const Operands use("decode_nf4", on);
  const int64_t count = y.numel() / Nf4Block::kWeights;
  use.check_fit(y.numel() % Nf4Block::kWeights == 0, {"y", y}, {"blocks", blocks}, "the first must have whole blocks");
  const auto* bytes = use.array<uint8_t>({"blocks", blocks}, count * int64_t{sizeof(Nf4Block)});
  const call::DecodeNf4 arguments{use.out({"y", y}), reinterpret_cast<const Nf4Block*>(bytes), count};
  if (count > 0) use.launch(arguments);
}

void encode_nf4_now(std::span<Nf4Block> blocks, std::span<const float> weights) {
  for (Nf4Block& block : blocks) {
    std::array<float, Nf4Block::kWeights> padded{};
    const size_t count = std::min(weights.size(), padded.size());
    std::copy_n(weights.begin(), count, padded.begin());
    block = encode_block(padded);
    weights = weights.subspan(count);
  }
}

void decode_nf4_now(std::span<float> weights, std::span<const Nf4Block> blocks) {
  for (size_t i = 0; i < weights.size(); ++i) {
    const Nf4Block& block = blocks[i / Nf4Block::kWeights];
    const uint8_t pair = block.codes[i % Nf4Block::kHalf];
    weights[i] = kNf4Values[i % Nf4Block::kWeights < Nf4Block::kHalf ? pair & 15 : pair >> 4] * block.absmax;
  }
}

}  // namespace fsdp::kernels
