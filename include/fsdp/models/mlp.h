#pragma once

#include "fsdp/models/model.h"

namespace fsdp::models {

/// The defaults are those of the mlp benchmark.
struct MlpOptions {
  int64_t layers = 6;
  int64_t width = 200;
  int64_t outputs = 64;
};

/// Layers of Linear and GELU, then LayerNorm and a last Linear.
class Mlp : public Stack {
 public:
  explicit Mlp(const MlpOptions& options = {});

  /// Turns [batch, width] into [batch, outputs].
  nn::Variable forward(nn::Variable x) const;

 private:
  std::vector<nn::Handle<nn::Linear>> layers_;
  nn::Handle<nn::LayerNorm> norm_;
  nn::Handle<nn::Linear> head_;
};

}  // namespace fsdp::models
