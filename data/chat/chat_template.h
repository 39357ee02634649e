#pragma once

#include <map>
#include <set>
#include <string>

#include "data/chat/jinja/template.h"
#include "io/json.h"

namespace fsdp::data {

/// A model's chat template, as its files have it.
struct ChatTemplate {
  std::string source;
  std::string origin;                            // Error messages name the template by it.
  std::map<std::string, std::string> variables;  // These are the special tokens, such as bos_token.
  /// This is the template named "tool_use", if there is one. As in transformers, it writes the chats that have tools.
  std::string tool_source{};
};

/// Returns whether the variables give tools, even an empty list of them.
bool has_tools(const OrderedJson& variables);

/// Returns the JSON as Python would load it. All of it gets that origin.
jinja::Value to_value(const OrderedJson& json, jinja::Origin origin = jinja::kTemplateOrigin);

/// One of a model's templates, parsed, with what transformers gives every rendering. Threads may share it.
class ChatRenderer {
 public:
  /// `today` is the date that the template may print.
  ChatRenderer(const ChatTemplate& chat_template, bool for_tools, const std::tm& today);

  const std::string& origin() const { return origin_; }
  /// Returns whether the template has that string in quotes.
  bool has_literal(const std::string& text) const { return literals_.contains(text); }
  /// Returns the strings in the template that look like markup, such as "</think>" and "/no_think".
  const std::set<std::string>& markup() const { return markup_; }

  /// `variables` are the other arguments of apply_chat_template. They override the special tokens.
  jinja::Text render(jinja::List messages, const jinja::Dict& variables, bool add_generation_prompt,
                     jinja::Budget& budget) const;

 private:
  std::string origin_;
  std::tm today_;
  jinja::Dict defaults_;
  std::optional<jinja::Template> template_;
  std::set<std::string> literals_, markup_;
};

/// Returns the text that transformers' apply_chat_template gives for a list of messages and an object of variables.
std::string render_chat(const ChatTemplate& chat_template, const OrderedJson& messages, const OrderedJson& variables,
                        bool add_generation_prompt, const std::tm& today);

}  // namespace fsdp::data
