#pragma once

#include <span>
#include <vector>

#include "fsdp/generate.h"
#include "fsdp/models/config.h"
#include "runtime/log.h"

namespace fsdp::trainer {

/// Chooses the next token from its logits. Its steps are those of transformers, in the same order.
struct Sampler {
  /// Takes what is not `given` from a model's generation config, and warns of the settings there that it lacks.
  /// `usual_temperature` is for a config that does not say whether to sample.
  static Sampler resolve(const SamplingOptions& given, const models::Config& generation, double usual_temperature,
                         const Logger& log);

  /// A logit of minus infinity rules its token out. `earlier` is the sequence so far, and `key` seeds the draw.
  int32_t draw(std::vector<float> logits, std::span<const int32_t> earlier, uint64_t key) const;
  /// Returns the settings as options of the command line.
  std::string describe() const;

  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
};

}  // namespace fsdp::trainer
