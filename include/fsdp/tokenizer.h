// Text to tokens and back, with the ids that transformers gives:
//
//     const auto tokenizer = fsdp::Tokenizer::load("HuggingFaceTB/SmolLM2-135M-Instruct");
//     const std::vector<int32_t> text = tokenizer.encode("Once upon a time");
//     const std::vector<int32_t> prompt =
//         tokenizer.apply_chat_template({{"user", "Hello!"}}, {.add_generation_prompt = true});
#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp {

namespace models {
struct ModelSource;
}  // namespace models

struct ChatMessage {
  std::string role;  // The usual roles are "system", "user" and "assistant".
  std::string content;
};

struct ChatOptions {
  /// Ends the chat with the start of an assistant's turn, so that the model answers.
  bool add_generation_prompt = false;
  /// Some templates print the date, which by default is this process's. Give one to be sure that all ranks agree.
  std::optional<std::tm> today{};
  /// A JSON array with the schemas of the tools that the assistant may call.
  std::string tools{};
  /// A JSON object with the template's other arguments, such as {"enable_thinking": false}.
  std::string variables{};
};

/// A model's BPE tokenizer, with its special tokens and its chat template. A model that comes without a
/// tokenizer reads bytes. A Tokenizer is a cheap handle, which threads may share. None of its calls is collective.
class Tokenizer {
 public:
  using Warn = std::function<void(const std::string& warning)>;

  /// `name` is a folder, a preset, or the OWNER/NAME of a model on the Hub, whose weights are not downloaded.
  /// Throws if the tokenizer is unsupported, or is missing from a model whose vocabulary is larger than the 256 bytes.
  static Tokenizer load(const std::string& name);
  /// Returns the tokenizer whose 256 tokens are the bytes.
  static Tokenizer bytes();
  /// Reads the source's files now, but parses them only at their first use, so that a program which gets its tokens
  /// from elsewhere can still pass on a tokenizer that is unsupported. `warn` hears if a pretrained model with a larger
  /// vocabulary has no tokenizer, and so reads bytes.
  Tokenizer(const models::ModelSource& source, Warn warn);

  /// Returns the tokens of UTF-8 text. With `add_special_tokens`, they start with the model's beginning-of-text token,
  /// if it has one and the text does not start with it already.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;
  /// Returns the bytes of a whole text, which may end within a character. As in transformers, it lacks the space that
  /// SentencePiece's tokenizers put before a text. An id that is no token adds nothing.
  std::string decode(std::span<const int32_t> tokens) const;
  /// Returns a token's bytes in the middle of a text, as streamed output needs them. They may be part of a character.
  std::string decode(int32_t token) const;

  /// Returns the tokens of a chat, as the model's template writes it.
  std::vector<int32_t> apply_chat_template(const std::vector<ChatMessage>& chat, const ChatOptions& options = {}) const;
  /// Returns the text of those tokens.
  std::string render_chat(const std::vector<ChatMessage>& chat, const ChatOptions& options = {}) const;
  /// These take the messages as a JSON array, so they may have tool calls, reasoning or any other keys. As in
  /// transformers, the template gets them as they are.
  std::vector<int32_t> apply_chat_template_to_json(std::string_view messages, const ChatOptions& options = {}) const;
  std::string render_json_chat(std::string_view messages, const ChatOptions& options = {}) const;

  /// Returns this tokenizer with another chat template, as a base model needs: a Jinja file, or "chatml". Its files()
  /// have that template and no other, and its stop_tokens() include those that end the template's turns.
  Tokenizer with_chat_template(const std::string& file_or_chatml) const;

  /// Returns one more than the highest id. A model's vocabulary is often padded beyond that.
  int32_t size() const;
  /// Returns the id of the token that is spelled so, such as "<|im_end|>", if that is one token.
  std::optional<int32_t> token_id(std::string_view spelling) const;
  /// Returns the spellings of "bos_token", "eos_token", "pad_token" and the like, by those names.
  std::map<std::string, std::string> special_tokens() const;
  /// Returns the token that ends a record in training.
  int32_t end_of_text() const;
  /// Returns the tokens that end generation.
  std::vector<int32_t> stop_tokens() const;

  /// Returns the files with which transformers tokenizes as this does, for models::Stack::files.
  std::map<std::string, std::string> files() const;

 private:
  friend struct TokenizerAccess;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace fsdp
