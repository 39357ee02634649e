#include "fsdp/models/mlp.h"

namespace fsdp::models {

Mlp::Mlp(const MlpOptions& options)
    : layers_(add_blocks<nn::Linear>("layers", options.layers, options.width, options.width)),
      norm_(add_module<nn::LayerNorm>("norm", options.width)),
      head_(add_module<nn::Linear>("head", options.width, options.outputs)) {}

nn::Variable Mlp::forward(nn::Variable x) const {
  for (const auto& layer : layers_) x = nn::gelu(layer(x));
  return head_(norm_(x));
}

}  // namespace fsdp::models
