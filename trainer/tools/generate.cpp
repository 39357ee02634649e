#include <algorithm>
#include <cmath>
#include <limits>

#include "data/text_encoding.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/nn/functional.h"
#include "fsdp/nn/modes.h"
#include "fsdp/tools.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/text_model.h"
#include "trainer/tools/inference.h"

namespace fsdp {
namespace {

/// Draws from softmax(logits / temperature), as the largest logit after adding Gumbel noise of that scale.
int32_t draw(const std::vector<float>& logits, const std::vector<bool>& allowed, double temperature, uint64_t key) {
  std::vector<double> scores(logits.size(), -std::numeric_limits<double>::infinity());
  for (size_t token = 0; token < logits.size(); ++token) {
    if (!allowed[token]) continue;
    require(std::isfinite(logits[token]), "the model's output is NaN or infinite. Train it with a lower --lr");
    const double uniform = (static_cast<double>(derive_key(key, token) >> 12) + 0.5) * 0x1p-52;
    scores[token] = logits[token] - temperature * std::log(-std::log(uniform));
  }
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

/// Returns the logits of the tokens that can follow `tokens`. Only the last context's worth of them count.
std::vector<float> next_logits(nn::Context& context, const nn::Handle<models::LanguageModel>& model,
                               std::span<const int32_t> tokens) {
  const int64_t length = std::min(std::ssize(tokens), model->context());
  const nn::Variable logits = model(nn::Variable(context, tokens.last(length), {1, length}));
  return nn::slice(nn::reshape(logits, {length, model->vocabulary()}), length - 1, 1).to_vector();
}

std::vector<int32_t> encode_prompt(const std::string& prompt, const data::Tokenizer& tokenizer, int64_t vocabulary) {
  require(tokenizer.is_bytes() || data::find_invalid_utf8(prompt) == std::string::npos,
          "--prompt is not valid UTF-8. Set the terminal to that");
  std::vector<int32_t> tokens = tokenizer.encode(prompt);
  data::add_prefix_once(tokens, tokenizer);
  require(!tokens.empty(), "the tokenizer drops all of --prompt. Give another");
  require(std::ranges::max(tokens) < vocabulary,
          "the prompt has the token {}, which is outside the model's vocabulary of {}. Leave that part out",
          std::ranges::max(tokens), vocabulary);
  return tokens;
}

}  // namespace

void generate(Job& job, const std::string& model, const std::string& prompt,
              const std::function<void(std::string_view)>& write, const GenerateOptions& options) {
  require(options.temperature >= 0, "--temperature is {}. Give 0 or more", options.temperature);
  const Logger& log = JobAccess::state(job).log();
  nn::JobContext context(job);
  trainer::TextModel declared(trainer::find_source(JobAccess::state(job), model), {.model = model}, log);
  const data::Tokenizer& tokenizer = declared.text.tokenizer();
  const std::vector<int32_t> stops = declared.text.stop_tokens();
  const auto is_stop = [&](int32_t token) { return std::ranges::find(stops, token) != stops.end(); };
  // A model's vocabulary is often padded beyond its tokenizer's.
  std::vector<bool> allowed(declared.language_model->vocabulary());
  for (int32_t id = 0; id < std::ssize(allowed); ++id) allowed[id] = !tokenizer.decode(id).empty() || is_stop(id);

  std::vector<int32_t> tokens = encode_prompt(prompt, tokenizer, declared.language_model->vocabulary());
  if (std::ssize(tokens) > declared.language_model->context()) {
    log.warn(fmt::format("the prompt has {} tokens, and the model sees only the last {}", tokens.size(),
                         declared.language_model->context()));
  }
  trainer::load_for_inference(context, declared, options.param_dtype, options.seed);

  // Every rank computes the same text, since each is needed to gather the weights.
  const nn::NoGrad no_grad(context);
  write(prompt);
  for (int64_t made = 0; made < options.tokens; ++made) {
    const uint64_t key = derive_key(options.seed, static_cast<uint64_t>(made));
    tokens.push_back(draw(next_logits(context, declared.language_model, tokens), allowed, options.temperature, key));
    if (is_stop(tokens.back())) break;
    write(tokenizer.decode(tokens.back()));
  }
}

}  // namespace fsdp
