#include "fsdp/models/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "models/check.h"

namespace fsdp::models {
namespace {

constexpr const char* kShareKey = "partial_rotary_factor";

/// Any other key would change the angles in a way that is not known here. Those of mrope place images, and leave text
/// as it is.
void refuse_unknown_keys(const Config& rope) {
  constexpr std::array<std::string_view, 19> kKnown{"rope_type",        "type",
                                                    "rope_theta",       kShareKey,
                                                    "factor",           "original_max_position_embeddings",
                                                    "low_freq_factor",  "high_freq_factor",
                                                    "beta_fast",        "beta_slow",
                                                    "truncate",         "attention_factor",
                                                    "mscale",           "mscale_all_dim",
                                                    "finetuned",        "short_factor",
                                                    "long_factor",      "mrope_section",
                                                    "mrope_interleaved"};
  for (const std::string& key : rope.keys()) {
    if (std::ranges::find(kKnown, key) == kKnown.end() && rope.has(key.c_str()))
      rope.refuse_other_than(key.c_str(), "absent");
  }
}

double read_share(const Config& config, const Config& rope, const RopeDialect& dialect) {
  const Config& level = rope.has(kShareKey) ? rope : config;
  const double share = level.positive(kShareKey, 1);
  if (share > 1) level.refuse(kShareKey, "at most 1");
  if (share != 1 && !dialect.partial) level.refuse(kShareKey, "1 in this family");
  return share;
}

RopeOptions::Llama3 read_llama3(const Config& rope, double original_context) {
  const RopeOptions::Llama3 bands{original_context, rope.positive("low_freq_factor"),
                                  rope.positive("high_freq_factor")};
  if (bands.high_frequency_factor <= bands.low_frequency_factor) {
    rope.refuse("high_freq_factor", "above low_freq_factor");
  }
  return bands;
}

double yarn_amplitude(const Config& rope, double factor) {
  const auto grown = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(factor, 1.0)); };
  const double slope = rope.number("mscale", 0, 100), divisor_slope = rope.number("mscale_all_dim", 0, 100);
  return slope > 0 && divisor_slope > 0 ? grown(slope) / grown(divisor_slope) : grown(1);
}

std::vector<double> read_pair_factors(const Config& rope, const char* key) {
  std::vector<double> factors = rope.numbers(key);
  if (factors.empty() || std::ranges::min(factors) <= 0) rope.refuse(key, "a list of numbers above 0");
  return factors;
}

/// Returns how far the scaling spares the pair: 1 if it keeps its frequency, and 0 if that is divided by the factor.
double share_kept(const RopeOptions& options, int64_t pair, int64_t pairs, double frequency) {
  constexpr double kTurn = 2 * std::numbers::pi;
  const auto ramp = [](double x, double low, double high) { return std::clamp((x - low) / (high - low), 0.0, 1.0); };
  if (const auto* bands = std::get_if<RopeOptions::Llama3>(&options.scaling)) {
    return ramp(frequency * bands->original_context / kTurn, bands->low_frequency_factor, bands->high_frequency_factor);
  }
  const auto* yarn = std::get_if<RopeOptions::Yarn>(&options.scaling);
  if (yarn == nullptr) return 0;
  const auto pair_that_makes = [&](double rotations) {
    return static_cast<double>(pairs) * std::log(yarn->original_context / (rotations * kTurn)) /
           std::log(options.theta);
  };
  const double fast = pair_that_makes(yarn->beta_fast), slow = pair_that_makes(yarn->beta_slow);
  const double low = std::max(yarn->truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(yarn->truncate ? std::ceil(slow) : slow, static_cast<double>(2 * pairs - 1));
  return 1 - ramp(static_cast<double>(pair), low, high == low ? high + 0.001 : high);
}

}  // namespace

RopeOptions read_rope_options(const Config& config, const RopeDialect& dialect) {
  // Where a config has both spellings of a setting, the one that counts here is the one that does in transformers.
  const Config scaling = config.section("rope_scaling");
  return read_rope_options(config, scaling.empty() ? config.section("rope_parameters") : scaling,
                           config.positive("rope_theta", RopeOptions().theta), dialect);
}

RopeOptions read_rope_options(const Config& config, const Config& rope, double theta, const RopeDialect& dialect) {
  const char* kind_key = rope.has("rope_type") ? "rope_type" : "type";
  std::string kind = rope.text(kind_key, "default");
  if (dialect.long_rope_only && (kind == "su" || kind == "yarn")) kind = "longrope";
  if (kind != "default" && kind != "longrope") {
    if (dialect.long_rope_only) rope.refuse_other_than(kind_key, "default or longrope");
    if (kind != "linear" && kind != "llama3" && kind != "yarn") {
      rope.refuse_other_than(kind_key, "default, linear, llama3, yarn or longrope");
    }
  }
  refuse_unknown_keys(rope);

  constexpr const char* kOriginalKey = "original_max_position_embeddings";
  const double context = config.positive("max_position_embeddings", 2048);
  const auto original = [&] { return config.positive(kOriginalKey, rope.positive(kOriginalKey, context)); };
  RopeOptions options{.theta = rope.positive("rope_theta", theta), .share = read_share(config, rope, dialect)};
  if (kind == "linear" || kind == "llama3") options.factor = rope.positive("factor");
  if (kind == "llama3") options.scaling = read_llama3(rope, original());
  if (kind == "yarn") {
    options.factor = rope.positive("factor", context / original());
    options.scaling = RopeOptions::Yarn{original(), rope.positive("beta_fast", 32), rope.positive("beta_slow", 1),
                                        rope.flag("truncate", true)};
    options.amplitude = rope.positive("attention_factor", yarn_amplitude(rope, options.factor));
  }
  if (kind == "longrope") {
    const double stretch = std::max(rope.positive("factor", context / original()), 1.0);
    options.scaling = RopeOptions::LongRope{std::llround(original()), read_pair_factors(rope, "short_factor"),
                                            read_pair_factors(rope, "long_factor")};
    options.amplitude = rope.positive("attention_factor", std::sqrt(1 + std::log(stretch) / std::log(original())));
  }
  require(std::isfinite(options.amplitude) && (kind != "yarn" || options.theta > 1),
          "{}: {} needs a rope_theta and an {} above 1", config.origin(), kind, kOriginalKey);
  return options;
}

std::vector<double> rope_frequencies(const RopeOptions& options, int64_t head_size, int64_t length) {
  const int64_t pairs = options.rotated(head_size) / 2;
  const auto* long_rope = std::get_if<RopeOptions::LongRope>(&options.scaling);
  std::vector<double> frequencies;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double plain = std::pow(options.theta, -static_cast<double>(pair) / static_cast<double>(pairs));
    if (long_rope != nullptr) {
      const bool is_long = length > long_rope->original_context;
      frequencies.push_back(plain / (is_long ? long_rope->long_factors : long_rope->short_factors).at(pair));
    } else {
      frequencies.push_back(std::lerp(plain / options.factor, plain, share_kept(options, pair, pairs, plain)));
    }
  }
  return frequencies;
}

nn::RopeTable make_rope_table(const RopeOptions& options, int64_t head_size) {
  auto table = nn::RopeTable::from_frequencies(head_size, rope_frequencies(options, head_size), options.amplitude);
  if (const auto* long_rope = std::get_if<RopeOptions::LongRope>(&options.scaling)) {
    const int64_t limit = long_rope->original_context;
    table.use_beyond(limit, rope_frequencies(options, head_size, limit + 1));
  }
  return table;
}

}  // namespace fsdp::models
