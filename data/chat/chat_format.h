#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "data/chat/chat.h"
#include "data/chat/template.h"
#include "data/sample.h"
#include "data/tokenizer/tokenizer.h"

namespace fsdp::data {

struct ChatTemplate {
  std::string source;
  std::string origin;                            // Error messages name the template by it.
  std::map<std::string, std::string> variables;  // These are the special tokens, such as bos_token.
};

/// A message has at least a role and a content.
using Message = std::map<std::string, std::string>;

/// Returns the text that transformers' apply_chat_template gives. `today` is the date that the template may print.
std::string render_chat(const ChatTemplate& chat_template, const std::vector<Message>& chat, bool add_generation_prompt,
                        const std::tm& today);

/// Turns chats into the tokens of transformers' apply_chat_template. Threads may share it.
class ChatFormat {
 public:
  /// Throws unless the template marks turns as ChatML or Llama 3 does. `today` is the date that it may print.
  ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer, const std::tm& today);

  /// These are what a record may say about its chat.
  struct Options {
    std::set<size_t> untrained;  // The indices of messages that are context, even if they are the assistant's.
    jinja::Dict variables;       // The template gets these, as it does apply_chat_template's other arguments.
  };

  /// The targets are what the assistant says, each time with the token that ends its turn.
  Sample encode(std::vector<Message> chat, const Options& options = {}) const;
  Sample encode_chat(const Chat& chat) const;

  std::string_view source() const { return source_.source; }

  /// Returns a hash of how it writes chats, which changes with the date if that is printed.
  uint64_t key() const { return key_; }

  /// These come before and after the assistant's words.
  struct Markers {
    std::string_view start, role, end;
  };

 private:
  std::string render(const std::vector<Message>& chat, jinja::Dict variables = {}) const;

  ChatTemplate source_;
  const Tokenizer& tokenizer_;
  std::tm today_;
  jinja::Template template_;
  Markers markers_;
  uint64_t key_;
};

}  // namespace fsdp::data
