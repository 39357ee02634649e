#pragma once

#include "kernels/call.h"
#include "kernels/convolution/axis.h"

namespace fsdp::kernels::call {

struct PoolShape {
  int64_t batch, channels;
  Axis down, across;

  /// Returns the weight of each input in an average.
  FSDP_HOST_DEVICE float place_weight() const { return 1 / static_cast<float>(down.taps * across.taps); }
};

struct Pixel {
  int64_t image, row, column;
};

struct Pool {
  static constexpr const char* kName = "pool";
  int64_t cuda_workspace() const;

  Out y;
  Out winners;  // It is null for an average.
  In x;
  PoolShape shape;
};

struct PoolBackward {
  static constexpr const char* kName = "pool_backward";

  Out dx;
  In dy;
  In winners;  // It is null for an average.
  PoolShape shape;
};

struct GateChannels {
  static constexpr const char* kName = "gate_channels";

  Out y;
  In x, gate;
  int64_t batch, pixels, channels;
};

struct GateChannelsBackward {
  static constexpr const char* kName = "gate_channels_backward";
  int64_t cuda_workspace() const;

  Out dx, dgate;  // They are never added to.
  In dy, x, gate;
  int64_t batch, pixels, channels;
};

using PoolingCalls = List<Pool, PoolBackward, GateChannels, GateChannelsBackward>;

}  // namespace fsdp::kernels::call
