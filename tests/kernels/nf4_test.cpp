#include "kernels/nf4/nf4.h"

#include <cmath>

#include "tests/kernels/workbench.h"

namespace fsdp::test {
namespace {

using kernels::kNf4Values;
using kernels::Nf4Block;

/// Searches for each weight's nearest value. The last block may be short.
Values nearest_in_nf4(std::span<const float> weights) {
  Values nearest;
  for (size_t first = 0; first < weights.size(); first += Nf4Block::kWeights) {
    const std::span block = weights.subspan(first, std::min<size_t>(Nf4Block::kWeights, weights.size() - first));
    const float absmax = std::abs(std::ranges::max(block, {}, [](float x) { return std::abs(x); }));
    for (const double weight : block) {
      nearest.push_back(
          absmax * std::ranges::min(kNf4Values, {}, [&](double code) { return std::abs(code * absmax - weight); }));
    }
  }
  return nearest;
}

std::vector<Nf4Block> encoded_in_nf4(std::span<const float> weights) {
  std::vector<Nf4Block> blocks((weights.size() + Nf4Block::kWeights - 1) / Nf4Block::kWeights);
  kernels::encode_nf4_now(blocks, weights);
  return blocks;
}

TEST_P(Kernel, Nf4DecodesToTheNearestOfItsValues) {
  for (const int64_t blocks : {0, 1, 3, 70}) {
    std::vector<float> weights = random_floats(blocks * Nf4Block::kWeights, blocks);
    if (blocks > 1) std::fill_n(weights.begin() + Nf4Block::kWeights, Nf4Block::kWeights, 0);
    const std::vector<Nf4Block> encoded = encoded_in_nf4(weights);
    const std::span bytes(reinterpret_cast<const uint8_t*>(encoded.data()), encoded.size() * sizeof(Nf4Block));
    const Tensor y = blank({std::ssize(weights)});
    kernels::decode_nf4(backend(), y, to_device(backend().device(), bytes, {std::ssize(bytes)}));
    EXPECT_TRUE(equals(y, nearest_in_nf4(weights))) << blocks;
  }
}

TEST(HostNf4, TakesAShortLastBlockAndChangesNothingTheSecondTime) {
  for (const float deviation : {1e-30F, 0.02F, 1e30F}) {
    const std::vector<float> weights = random_floats(64 * 5 + 13, 1, deviation);
    std::vector<float> once(weights.size()), twice(weights.size());
    kernels::decode_nf4_now(once, encoded_in_nf4(weights));
    kernels::decode_nf4_now(twice, encoded_in_nf4(once));
    EXPECT_TRUE(all_close(once, nearest_in_nf4(weights), 0, 0));
    EXPECT_TRUE(same_bits(twice, once));
  }
}

}  // namespace
}  // namespace fsdp::test
