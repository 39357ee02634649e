// The settings of operations.
#pragma once

#include <cstdint>

namespace fsdp {

enum class Activation : uint8_t { kGelu, kGeluTanh, kRelu };

/// The function on the gate of a gated linear unit. The first gives SwiGLU, and the next two GeGLU.
enum class Gate : uint8_t { kSilu, kGelu, kGeluTanh, kSigmoid };

/// A target that adds nothing to the loss or the gradient. Every negative target is treated alike.
inline constexpr int32_t kIgnoreTarget = -100;

/// A number for each direction of an image. One stands for both.
struct Extent {
  constexpr Extent(int64_t both) : Extent(both, both) {}  // NOLINT(google-explicit-constructor)
  constexpr Extent(int64_t down, int64_t across) : height(down), width(across) {}

  int64_t height, width;
};

struct ConvolutionOptions {
  Extent stride = 1;
  Extent padding = 0;  // Zeros, on both sides.
  Extent dilation = 1;
  int64_t groups = 1;
};

struct PoolWindow {
  Extent size = 2;
  Extent stride = size;
  Extent padding = 0;  // At most half the size.
};

}  // namespace fsdp
