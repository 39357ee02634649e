// The frequencies of rotary position embeddings (RoPE), as a Hugging Face config gives them.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "fsdp/models/llama.h"

namespace fsdp::models {
namespace {

RopeOptions::Llama3 read_llama3(const Config& config, const Config& rope, int64_t context) {
  constexpr const char* kContext = "original_max_position_embeddings";
  const RopeOptions::Llama3 bands{
      .original_context = config.positive(kContext, rope.positive(kContext, static_cast<double>(context))),
      .low_frequency_factor = rope.positive("low_freq_factor"),
      .high_frequency_factor = rope.positive("high_freq_factor")};
  if (bands.high_frequency_factor <= bands.low_frequency_factor)
    rope.refuse("high_freq_factor", "above low_freq_factor");
  return bands;
}

}  // namespace

RopeOptions read_rope_options(const Config& config, int64_t context) {
  // Where a config has both spellings of a setting, the one that counts here is the one that does in transformers.
  const Config scaling = config.section("rope_scaling");
  const Config rope = scaling.empty() ? config.section("rope_parameters") : scaling;
  for (const Config* level : {&config, &rope}) {
    if (level->positive("partial_rotary_factor", 1) != 1) level->refuse_other_than("partial_rotary_factor", "1");
  }
  if (rope.has("full_attention")) rope.refuse("full_attention", "absent, since all layers share one RoPE");

  RopeOptions options;
  options.theta = rope.positive("rope_theta", config.positive("rope_theta", options.theta));
  const char* kind_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string kind = rope.text(kind_key, "default");
  if (kind == "default") return options;
  if (kind != "linear" && kind != "llama3") rope.refuse_other_than(kind_key, "default, linear or llama3");
  options.factor = rope.positive("factor");
  if (kind == "llama3") options.llama3 = read_llama3(config, rope, context);
  return options;
}

std::vector<double> rope_frequencies(const RopeOptions& options, int64_t head_size) {
  std::vector<double> frequencies;
  for (int64_t element = 0; element < head_size; element += 2) {
    const double plain = std::pow(options.theta, -static_cast<double>(element) / static_cast<double>(head_size));
    double kept = 0;
    if (const auto& bands = options.llama3) {
      const double rotations = plain * bands->original_context / (2 * std::numbers::pi);
      kept = std::clamp(
          (rotations - bands->low_frequency_factor) / (bands->high_frequency_factor - bands->low_frequency_factor), 0.0,
          1.0);
    }
    frequencies.push_back(std::lerp(plain / options.factor, plain, kept));
  }
  return frequencies;
}

}  // namespace fsdp::models
