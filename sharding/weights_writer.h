// Whole weights as Hugging Face stores them, written in bounded memory.
#pragma once

#include <deque>

#include "io/safetensors.h"
#include "sharding/engine.h"

namespace fsdp {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

/// How fp32 weights become bf16 or fp16. Tuning moves most weights by less than half the gap between two bf16 values,
/// so rounding to the nearest puts them back where they started. Stochastic rounding keeps the move on average. Its
/// random numbers follow from a tensor's name and an element's index, so an export is the same on every call.
enum class Rounding : uint8_t { kStochastic, kNearest };

struct ExportOptions {
  DType dtype = DType::kFloat32;  // Floating arrays are written as fp32, bf16 or fp16.
  /// Past this, the weights are split into numbered files with an index. A larger tensor gets a file of its own.
  int64_t max_file_bytes = int64_t{5} << 30;
  Rounding rounding = Rounding::kStochastic;
};

class WeightsWriter {
 public:
  /// The arrays are fp32 or integers, and `folder` exists.
  WeightsWriter(Path folder, const std::vector<TensorInfo>& arrays, const ExportOptions& options);

  /// Adds the next elements of an array, from a host tensor. Throws if one is too large for fp16.
  void append(const std::string& name, const Tensor& values);
  /// Gives the files their names. Before this call they have temporary ones.
  void commit();

 private:
  Path folder_;
  DType dtype_;
  Rounding rounding_;
  std::deque<SafetensorsWriter> files_;
  std::vector<std::string> file_names_;
  std::map<std::string, size_t> file_of_;
  std::map<std::string, int64_t> rounded_;  // How many elements of each array have been narrowed so far.
  int64_t total_bytes_ = 0;
};

/// Rank 0 writes the parameters, each under its first name, and the buffers. Collective, as is a failure.
void save_weights(Engine& engine, const Path& folder, const ExportOptions& options = {});

}  // namespace fsdp
