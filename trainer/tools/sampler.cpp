#include "trainer/tools/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::trainer {
namespace {

/// Those of transformers' settings that change which tokens come, each with the value that does nothing.
void warn_of_unused_settings(const models::Config& generation, const Logger& log) {
  constexpr std::array<std::pair<const char*, float>, 7> kNumbers{{{"num_beams", 1},
                                                                   {"typical_p", 1},
                                                                   {"no_repeat_ngram_size", 0},
                                                                   {"epsilon_cutoff", 0},
                                                                   {"eta_cutoff", 0},
                                                                   {"min_length", 0},
                                                                   {"min_new_tokens", 0}}};
  const auto warn = [&](const char* key) {
    log.warn(fmt::format("{} sets {}, which is not applied", generation.origin(), key));
  };
  for (const auto& [key, neutral] : kNumbers) {
    if (generation.number(key, neutral, std::numeric_limits<float>::max()) != neutral) warn(key);
  }
  for (const char* key :
       {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"}) {
    if (generation.has(key)) warn(key);
  }
}

/// Returns the tokens that top-k, top-p and min-p leave.
std::vector<int32_t> candidates(const Sampler& sampler, std::span<const float> logits) {
  const float best = std::ranges::max(logits);
  const auto weight = [&](int32_t token) { return std::exp((logits[token] - best) / sampler.temperature); };
  const auto likelier = [&](int32_t a, int32_t b) { return std::pair(logits[b], a) < std::pair(logits[a], b); };
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (std::isfinite(logits[token])) tokens.push_back(token);
  }
  if (sampler.top_k > 0 && sampler.top_k < std::ssize(tokens)) {
    std::ranges::nth_element(tokens, tokens.begin() + sampler.top_k, likelier);
    tokens.resize(sampler.top_k);
  }
  if (sampler.top_p < 1) {
    std::ranges::sort(tokens, likelier);
    double total = 0;
    for (const int32_t token : tokens) total += weight(token);
    size_t count = 0;
    for (double mass = 0; count < tokens.size() && (count == 0 || mass < sampler.top_p * total); ++count) {
      mass += weight(tokens[count]);
    }
    tokens.resize(count);
  }
  if (sampler.min_p > 0) std::erase_if(tokens, [&](int32_t token) { return weight(token) < sampler.min_p; });
  return tokens;
}

}  // namespace

Sampler Sampler::resolve(const SamplingOptions& given, const models::Config& generation, double usual_temperature,
                         const Logger& log) {
  constexpr float kUnbounded = std::numeric_limits<float>::max();
  constexpr int64_t kTransformersTopK = 50;
  warn_of_unused_settings(generation, log);
  Sampler own{.temperature = generation.has("do_sample") ? 0 : usual_temperature,
              .repetition_penalty = generation.positive("repetition_penalty", 1)};
  if (generation.flag("do_sample", false)) {
    own.temperature = generation.number("temperature", 1, kUnbounded);
    own.top_k = generation.count_or_zero("top_k", kTransformersTopK);
    own.top_p = generation.number("top_p", 1, kUnbounded);
    own.min_p = generation.number("min_p", 0, kUnbounded);
  }
  const Sampler sampler{given.temperature.value_or(own.temperature), given.top_k.value_or(own.top_k),
                        given.top_p.value_or(own.top_p), given.min_p.value_or(own.min_p),
                        given.repetition_penalty.value_or(own.repetition_penalty)};
  require(sampler.temperature >= 0, "--temperature is {}. Give 0 or more", sampler.temperature);
  require(sampler.top_k >= 0, "--top-k is {}. Give 0 or more", sampler.top_k);
  require(sampler.top_p >= 0 && sampler.top_p <= 1, "--top-p is {}. Give from 0 to 1", sampler.top_p);
  require(sampler.min_p >= 0 && sampler.min_p <= 1, "--min-p is {}. Give from 0 to 1", sampler.min_p);
  require(sampler.repetition_penalty > 0, "--repetition-penalty is {}. Give more than 0", sampler.repetition_penalty);
  require(sampler.temperature > 0 || given.temperature || !(given.top_k || given.top_p || given.min_p),
          "the model takes the likeliest token by default, so --top-k, --top-p and --min-p would do nothing. Add "
          "--temperature");
  return sampler;
}

int32_t Sampler::draw(std::vector<float> logits, std::span<const int32_t> earlier, uint64_t key) const {
  if (repetition_penalty != 1) {
    for (const int32_t token : std::set(earlier.begin(), earlier.end())) {
      float& logit = logits[token];
      logit = static_cast<float>(logit < 0 ? logit * repetition_penalty : logit / repetition_penalty);
    }
  }
  if (temperature == 0) return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  // The largest logit after adding Gumbel noise of this scale is a draw from softmax(logits / temperature).
  std::pair best{-std::numeric_limits<double>::infinity(), int32_t{0}};
  for (const int32_t token : candidates(*this, logits)) {
    const double uniform = (static_cast<double>(derive_key(key, static_cast<uint64_t>(token)) >> 12) + 0.5) * 0x1p-52;
    best = std::max(best, {logits[token] - temperature * std::log(-std::log(uniform)), token});
  }
  return best.second;
}

std::string Sampler::describe() const {
  std::string text = fmt::format("--temperature {:g}", temperature);
  if (temperature > 0 && top_k > 0) text += fmt::format(" --top-k {}", top_k);
  if (temperature > 0 && top_p < 1) text += fmt::format(" --top-p {:g}", top_p);
  if (temperature > 0 && min_p > 0) text += fmt::format(" --min-p {:g}", min_p);
  if (repetition_penalty != 1) text += fmt::format(" --repetition-penalty {:g}", repetition_penalty);
  return text;
}

}  // namespace fsdp::trainer
