// What the library may do with modules, parameters and buffers, and their users may not.
#pragma once

#include "fsdp/nn/module.h"
#include "nn/autograd.h"
#include "sharding/spec.h"

namespace fsdp::nn {

/// What fully_shard attaches to a parameter, a buffer and a module.
struct ParameterBinding {
  JobContext* context;
  UnitId unit;
  ParameterId id;
  Variable variable;
};

/// Freezes or unfreezes a sharded parameter in its job, and gives it a variable to match.
void rebind_parameter(ParameterBinding& binding, bool trainable);

struct BufferBinding {
  BufferId id;
  Variable variable;
};

struct ModuleBinding {
  JobContext* context;
  UnitId unit;
};

/// How a parameter is stored if it is frozen when it is sharded.
struct ParameterStorage {
  WeightFormat exact = WeightFormat::kFloat32;  // It holds the first values without loss.
  bool quantized = false;
  bool base = false;  // See ParameterSpec::base.
};

class Linear;
struct LoraOptions;

struct ModuleAccess {
  static ParameterSpec spec(const Parameter& parameter);
  static BufferSpec spec(const Buffer& buffer);

  static ParameterStorage& storage(const Parameter& parameter);
  static void add_adapter(Linear& layer, const LoraOptions& options);
  static bool is_of_adapter(const Parameter& parameter);

  /// These replace the declared initialisation, before the module is sharded.
  static void set_first_values(const Parameter& parameter, PretrainedValues values);
  static void set_first_values(const Buffer& buffer, std::vector<double> values);

  /// Each is null until it has been bound.
  static const ParameterBinding* binding(const Parameter& parameter);
  static const BufferBinding* binding(const Buffer& buffer);
  static const ModuleBinding* binding(const Module& module);

  static void bind(const Parameter& parameter, ParameterBinding binding);
  static void bind(const Buffer& buffer, BufferBinding binding);
  static void bind(Module& module, ModuleBinding binding);

  /// The last wrapper to be added is the outermost.
  static void add_wrapper(Module& module, std::unique_ptr<CallWrapper> wrapper);
};

}  // namespace fsdp::nn
