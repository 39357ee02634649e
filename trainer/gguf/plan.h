// What a GGUF file holds for a model, in the terms of llama.cpp's architectures.
#pragma once

#include <functional>

#include "fsdp/models.h"
#include "io/gguf.h"

namespace fsdp::gguf {

/// Says how one of the file's tensors follows from a parameter. Both count as matrices, of which a vector is one row.
struct Conversion {
  using IndexMap = std::function<int64_t(int64_t)>;

  std::string name;
  std::vector<int64_t> shape;
  std::string parameter{};
  /// These give the parameter's row or column for each of the tensor's. By default it is the same.
  IndexMap row{}, column{};
  bool transposed = false;               // Then neither map applies.
  std::function<float(float)> change{};  // It is applied to each value.
  bool stays_fp32 = false;               // All vectors do so anyway.
  std::vector<float> constants{};        // A tensor without a parameter has these values.
};

struct Plan {
  std::string architecture;
  Metadata metadata;
  std::vector<Conversion> tensors;
  std::vector<std::string> warnings;
};

/// Refuses by name whatever llama.cpp would compute otherwise than transformers. `model` is what `config` declares.
Plan plan_model(const models::LanguageModel& model, const models::Config& config);

}  // namespace fsdp::gguf
