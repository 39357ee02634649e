// What a front end tells the engine about its model: names and shapes, but no data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fsdp/core/parameters.h"
#include "fsdp/core/shape.h"

namespace fsdp {

/// These ids count from 0, in the order of declaration.
enum class UnitId : int {};
enum class ParameterId : int {};
enum class BufferId : int {};

/// kRecompute is a forward pass that backward runs again, to refill activations.
enum class Phase : uint8_t { kForward, kBackward, kRecompute };

/// Where a unit is in a step. It is kBackwardPre from the start of its backward, and kBackwardPost from its reduction
/// until all of backward ends. A frozen unit has no reduction.
enum class TrainingState : uint8_t { kIdle, kForward, kBackwardPre, kBackwardPost, kSummoned };

std::string_view to_string(Phase phase);
std::string_view to_string(TrainingState state);

struct ParameterSpec {
  std::string name;
  Shape shape;
  Init init;
  bool trainable = true;
  std::vector<std::string> aliases;  // The other names of a tied parameter.
};

/// State that is not trained, such as running statistics. Every rank keeps all of it, on the device.
struct BufferSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::kFloat32;  // fp32, int32 or int64. fp32 stands for the unit's Precision::buffers.
  std::vector<double> values;     // Give no values for zeros, one for all elements, or one for each.
};

/// The ranks' gradients are divided by `pre`, summed, and divided by `post`. Sums are formed in fp32, so the split
/// matters only where fp32 gradients travel as fp16: `pre` then keeps them from overflowing on the way.
struct DivideFactors {
  /// Returns the factors of a mean, with `pre` near the root of the number of ranks.
  static DivideFactors mean(int ranks);

  bool operator==(const DivideFactors&) const = default;

  float pre = 1;
  float post = 1;
};

/// Parameters that are gathered together.
struct UnitSpec {
  std::string name;
  std::vector<ParameterSpec> parameters;
  Precision precision;
  /// If false, the unit stays gathered from forward until backward or the next update: that spends memory to save a
  /// gather, as ZeRO-2 (SHARD_GRAD_OP) does.
  bool reshard_after_forward = true;
  /// If false, each parameter is sharded, gathered and reduced by itself.
  bool flatten = true;
  std::vector<BufferSpec> buffers;
};

/// Describes a unit well enough to tell it from any other, as in "3 tensors, 1200 elements, bf16/fp32, ...".
std::string describe(const UnitSpec& spec);

}  // namespace fsdp
