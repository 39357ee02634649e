// NormalFloat4 (NF4), the format of QLoRA: a weight is one of 16 values times the largest magnitude in its block.
#pragma once

#include <array>
#include <cstdint>

namespace fsdp::kernels {

/// These quantiles of the normal distribution have the bits that they have in bitsandbytes.
inline constexpr std::array<float, 16> kNf4Values{
    -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
    0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};

/// A block carries its own scale, so an array of blocks can be cut into shards and gathered as plain bytes.
struct Nf4Block {
  static constexpr int kWeights = 64;
  static constexpr int kHalf = kWeights / 2;

  /// The low four bits of byte i are the code of weight i, and the high four that of weight i + kHalf. Neighbouring
  /// weights then come from neighbouring bytes, as vector loads want them.
  std::array<uint8_t, kHalf> codes;
  float absmax;
};

}  // namespace fsdp::kernels
