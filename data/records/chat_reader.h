#pragma once

#include <optional>
#include <set>
#include <string>

#include "data/chat/chat.h"
#include "data/records/content.h"
#include "data/records/fields.h"

namespace fsdp::data {

/// Puts a chat together from a record's columns, in the one form that ChatFormat takes. A message gets a role that is
/// system, developer, user, assistant or tool, and a string as its "content". If it has them, its "reasoning_content",
/// its "tool_calls" and its other keys follow.
class ChatReader {
 public:
  /// Takes the record's system prompt, tools and template arguments. `chat_template` is the template's source, which
  /// tells which other keys have an effect. Those that have none are added to `unused`.
  ChatReader(Fields& record, std::string_view chat_template, std::set<std::string>& unused);

  /// What a list of messages is to its record.
  enum class Part : uint8_t {
    kTurns,
    kPrompt,   // None of its turns is a target.
    kHistory,  // It may have pairs of a user's words and an assistant's.
  };

  /// Adds messages in OpenAI's, Anthropic's or ShareGPT's form. Errors call the list `name`.
  void add_messages(const OrderedJson& messages, const std::string& name, Part part = Part::kTurns);
  /// Adds a message that is made of the record's own columns.
  void add_turn(std::string_view role, Content content);

  bool has_turn_of(std::string_view role) const;
  bool ends_with_answer() const;
  /// Returns the words and the reasoning of all messages.
  std::string said() const;

  Chat finish() && { return std::move(chat_); }

 private:
  void read_variables(Fields& record);
  void add_message(Fields message, Part part, bool keep_nulls);
  void pass_on_other_keys(const Fields& message);
  void note_if_unused(const std::string& prefix, std::string_view key);

  std::string_view chat_template_;
  std::set<std::string>& unused_;
  Chat chat_;
  std::optional<std::string> system_column_;  // It is set until a message follows the one that this column gave.
};

/// Returns the messages in a cell, if it has a list or a message, or a string that is surely one of those and not
/// words about one. A prompt never ends with an assistant's turn, and an answer starts with one.
std::optional<OrderedJson> find_messages(const OrderedJson& cell, const std::string& name, bool is_answer);

}  // namespace fsdp::data
