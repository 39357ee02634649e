// LoRA adapters in PEFT's format: a folder with adapter_config.json and adapter_model.safetensors.
#pragma once

#include <map>
#include <set>

#include "fsdp/models.h"
#include "io/file.h"
#include "sharding/weight_format.h"

namespace fsdp::models {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

/// All that describes a model's adapters but their weights.
struct AdapterDescription {
  /// Throws if the model has no adapters, or if they are not all that it trains.
  static AdapterDescription of(const nn::Module& model, const Origin& base);

  std::string config;  // It is the text of adapter_config.json.
  /// What PEFT would warn of in the config goes into the metadata of the weights.
  std::map<std::string, std::string> notes;
};

/// An adapter that has been saved, in a folder or in a checkpoint.
struct Adapter {
  struct StoredMatrix {
    Shape shape;
    ReadWeights read;
  };

  /// Returns whether a folder holds an adapter and no model.
  static bool is_in(const Path& folder);
  static Adapter open(const Path& folder);
  /// Reads the settings, and refuses those that are not plain LoRA's. `from` starts the error messages.
  Adapter(AdapterDescription described, std::string from);

  struct Layer {
    nn::Linear* linear;
    StoredMatrix a, b;
  };
  /// Returns the adapted layers of the model, each with its lora_A and its lora_B. Throws unless all matrices fit.
  std::vector<Layer> layers_of(const nn::Module& model) const;

  AdapterDescription description;
  std::string origin;
  Path folder;  // It is empty for a checkpoint's.
  Origin base;
  nn::LoraOptions options;
  std::set<std::string> quantized;
  std::map<std::string, StoredMatrix> matrices;  // Their names end in lora_A.weight or lora_B.weight.
  uint64_t hash = 0;
};

/// Finds the base that an adapter names, and downloads it if need be.
ModelSource find_base(const Origin& base, const DownloadOptions& options = {});

/// Adds the adapter to a model that is not sharded yet, to be trained further. The base is quantised as it was.
void attach_adapter(nn::Module& model, const Adapter& adapter);

/// Adds the adapter's products to the first values of a model without adapters, after quantising those as they were.
void merge_adapter(const nn::Module& model, const Adapter& adapter);

/// Returns those of a model's files that go beside its adapter. With a config there, transformers would look for a
/// whole model.
inline ModelFiles files_for_adapter(ModelFiles files) {
  files.erase(kConfigFile);
  return files;
}

/// Writes the config and the fp32 weights of an adapter whose matrices have these `shapes`. `read` must give each in
/// turn, in the order of their names.
void write_adapter(const Path& folder, const AdapterDescription& description,
                   const std::map<std::string, Shape>& shapes,
                   const std::function<void(const std::string& name, const Tensor& to)>& read);

}  // namespace fsdp::models
