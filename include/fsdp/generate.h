// Text from a model, as `fsdp generate` and `fsdp chat` give it. Both need a job that has no model yet. All calls are
// collective, with the same arguments on all ranks, and every rank gets the same text. models::Predictor gives logits
// instead, from a model that you have loaded yourself.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "fsdp/job.h"

namespace fsdp {

/// How the next token is chosen, as in transformers. What is left unset comes from the model's generation_config.json.
struct SamplingOptions {
  /// A higher temperature gives more varied text, and 0 takes the likeliest token. If the model has no do_sample, the
  /// default is 0 in a chat and 0.8 for a text.
  std::optional<double> temperature{};
  /// Only this many of the likeliest tokens can be drawn. 0 allows all.
  std::optional<int64_t> top_k{};
  /// Only the fewest likeliest tokens whose probabilities add up to this can be drawn.
  std::optional<double> top_p{};
  /// Only the tokens that are at least this share as likely as the likeliest can be drawn.
  std::optional<double> min_p{};
  /// The logits of the tokens that have occurred are divided by this, or if they are negative multiplied.
  std::optional<double> repetition_penalty{};
};

struct GenerateOptions {
  /// The most tokens to add. The default is 256 for a text, and 4,096 for each answer of a chat.
  std::optional<int64_t> tokens{};
  SamplingOptions sampling{};
  uint64_t seed = 0;
  /// By default this is bf16 on a GPU that has it, and otherwise fp32.
  std::optional<DType> param_dtype{};
};

/// It gets each token's bytes as soon as they are known. They need not be whole characters.
using TextSink = std::function<void(std::string_view)>;

/// Continues a text. `write` gets the prompt first, once the model is ready.
void generate(Job& job, const std::string& model, const std::string& prompt, const TextSink& write,
              const GenerateOptions& options = {});

struct ChatSetup {
  /// The system message. Without one, the template may write its own.
  std::string system{};
  /// A Jinja file or "chatml", in place of the model's template.
  std::string chat_template{};
  /// A JSON object with the template's other arguments, such as {"enable_thinking": false}.
  std::string variables{};
};

/// A conversation with a model, through its chat template. The job must outlive it.
class Chat {
 public:
  Chat(Job& job, const std::string& model, const ChatSetup& setup = {}, const GenerateOptions& options = {});
  ~Chat();

  /// Adds the user's message and the model's answer to the conversation, and returns the answer. When the model's
  /// context fills up, the oldest turns are forgotten, with a warning. A message that is refused changes nothing.
  std::string answer(const std::string& message, const TextSink& write = {});
  /// Forgets all but the system message.
  void clear();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Chat::answer throws this, on all ranks, for a message that is not UTF-8 or does not fit the context.
class BadMessage : public Error {
 public:
  using Error::Error;
};

}  // namespace fsdp
