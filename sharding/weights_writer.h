// Whole weights as Hugging Face stores them, written in bounded memory.
#pragma once

#include <deque>

#include "fsdp/core/export.h"
#include "io/safetensors.h"
#include "sharding/expert_tensors.h"
#include "sharding/slots.h"

namespace fsdp {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

/// Gives `values`, which are fp32 and start at element `first` of the array `name`, the values that an export in
/// `dtype` would hold. Random numbers follow the exported tensors, so it does not matter whether experts were stacked
/// before.
void round_as_exported(const Tensor& values, DType dtype, const ExportedTensors& exported, const std::string& name,
                       int64_t first);

class WeightsWriter {
 public:
  /// The arrays are fp32 or integers, and `folder` exists. Stacked experts are written apart.
  WeightsWriter(Path folder, const std::vector<TensorInfo>& arrays, const ExportOptions& options);

  /// Adds the next elements of an array, from a host tensor. Throws if one is too large for fp16.
  void append(const std::string& name, const Tensor& values);
  /// Gives the files their names. Before this call they have temporary ones.
  void commit();

 private:
  void append_to_tensor(const std::string& name, int64_t first, const Tensor& values);

  Path folder_;
  ExportedTensors exported_;
  DType dtype_;
  Rounding rounding_;
  std::deque<SafetensorsWriter> files_;
  std::vector<std::string> file_names_;
  std::map<std::string, size_t> file_of_;
  std::map<std::string, int64_t> appended_;  // It counts the elements of each array so far.
  int64_t total_bytes_ = 0;
};

/// Rank 0 writes the parameters, each under its first name, and the buffers. Collective, as is a failure.
void save_weights(Engine& engine, const Path& folder, const ExportOptions& options = {});

/// All ranks call this before a slot is written. What it returns, if anything, changes the slot's chunks on rank 0.
using SlotEditor = std::function<ChunkVisitor(const Slot& slot)>;
/// Likewise for some of the model's slots.
void save_weights(Engine& engine, const std::vector<Slot>& slots, const Path& folder, const ExportOptions& options,
                  const SlotEditor& editor);

}  // namespace fsdp
