// What a front end tells the engine about its model: names and shapes, but no data.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/core/internal.h"
#include "fsdp/core/parameters.h"
#include "fsdp/core/shape.h"
#include "fsdp/core/training.h"

namespace fsdp {

/// These ids count from 0, in the order of declaration.
enum class UnitId : int {};
enum class ParameterId : int {};
enum class BufferId : int {};

/// kRecompute is a forward pass that backward runs again, to refill activations.
enum class Phase : uint8_t { kForward, kBackward, kRecompute };

std::string_view to_string(Phase phase);

/// A parameter's first values, where they come from files.
struct PretrainedValues {
  /// Reads the elements from `first` on into a flat fp32 host tensor.
  std::function<void(int64_t first, const Tensor& to)> read;
  uint64_t files_hash = 0;  // The ranks compare it, to be sure that they read the same model.
};

struct ParameterSpec {
  std::string name;
  Shape shape;
  Init init;
  bool trainable = true;
  std::vector<std::string> aliases;            // The other names of a tied parameter.
  std::optional<PretrainedValues> pretrained;  // It replaces `init`, and is dropped once it has been read.
  /// The format and `base` apply only to a parameter that is declared frozen. One in a half type gets fp32 master
  /// weights when it is unfrozen, or given values that the half type cannot hold.
  WeightFormat format = WeightFormat::kFloat32;
  /// A base is what adapters are trained over. It stays frozen, and checkpoints leave its pretrained values out.
  bool base = false;
};

/// State that is not trained, such as running statistics. Every rank keeps all of it, on the device.
struct BufferSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::kFloat32;  // fp32, int32 or int64. fp32 stands for the unit's Precision::buffers.
  std::vector<double> values;     // Give no values for zeros, one for all elements, or one for each.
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
