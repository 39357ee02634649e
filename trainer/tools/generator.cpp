#include "trainer/tools/generator.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <limits>

#include "data/tokenizer/access.h"
#include "hub/adapter.h"
#include "hub/tokenizer_files.h"
#include "io/json.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/tools/inference.h"

namespace fsdp::trainer {
namespace {

/// Before there was a generation config, its keys were in the model's.
models::Config read_generation_config(const models::ModelSource& source) {
  Path path = source.folder / models::kGenerationFile;
  if (source.adapter && present(source.adapter->folder / models::kGenerationFile))
    path = source.adapter->folder / models::kGenerationFile;
  if (source.folder.empty() || !present(path)) return source.config;
  return models::Config::parse(read_json_object(path, models::kMaxConfigBytes).dump(), path);
}

Tokenizer open_tokenizer(const models::ModelSource& source, const ChatSetup* chat, const Logger& log) {
  Tokenizer tokenizer(source, [&log](const std::string& warning) { log.warn(warning); });
  if (chat == nullptr) return tokenizer;
  if (!chat->chat_template.empty()) return tokenizer.with_chat_template(chat->chat_template);
  TokenizerAccess::model(tokenizer).stop_where_records_end();  // A base model's config often omits the end of a turn.
  return tokenizer;
}

}  // namespace

Generator::Generator(Job& job, const std::string& model, const GenerateOptions& options, const ChatSetup* chat)
    : log_(JobAccess::state(job).log()),
      options_(options),
      context_(job),
      declared_(find_source(JobAccess::state(job), model), {.model = model}, log_),
      tokenizer_(open_tokenizer(declared_.source, chat, log_)),
      sampler_(Sampler::resolve(options.sampling, read_generation_config(declared_.source), chat != nullptr ? 0 : 0.8,
                                log_)),
      limit_(options.tokens.value_or(chat != nullptr ? 4096 : 256)),
      stops_(tokenizer_.stop_tokens()),
      predictor_(context_, declared_.language_model) {
  for (int32_t token = 0; token < declared_.language_model->vocabulary(); ++token) {
    if (tokenizer_.decode(token).empty() && !stops_at(token)) unused_.push_back(token);
  }
}

void Generator::load() {
  load_for_inference(context_, declared_, options_.param_dtype, options_.seed);
  log_.info("generating with " + sampler_.describe());
}

void Generator::check(std::span<const int32_t> prompt) const {
  require(!prompt.empty(), "the tokenizer drops all of the prompt. Give another");
  const int64_t vocabulary = declared_.language_model->vocabulary();
  require(std::ranges::max(prompt) < vocabulary,
          "the prompt has the token {}, which is outside the model's vocabulary of {}. Leave that part out",
          std::ranges::max(prompt), vocabulary);
}

bool Generator::extend(std::vector<int32_t> tokens, int64_t most, const std::function<bool(int32_t)>& take) {
  for (int64_t made = 0; made < most; ++made) {
    std::vector<float> logits = predictor_.next_logits(tokens);
    require(std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }),
            "the model's output is NaN or infinite. In fp16, try another --param-dtype. Otherwise train it with a "
            "lower --lr");
    for (const int32_t token : unused_) logits[token] = -std::numeric_limits<float>::infinity();
    tokens.push_back(sampler_.draw(std::move(logits), tokens, derive_key(options_.seed, draws_++)));
    if (stops_at(tokens.back()) || !take(tokens.back())) return true;
  }
  return false;
}

bool Generator::stops_at(int32_t token) const { return std::ranges::find(stops_, token) != stops_.end(); }

}  // namespace fsdp::trainer
