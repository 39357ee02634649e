#pragma once

#include "data/chat/chat.h"
#include "data/chat/chat_template.h"

namespace fsdp::data {

/// The form in which a template wants its messages. The defaults are the form that a Chat has.
struct Dialect {
  std::string reasoning_key = "reasoning_content";
  bool reasoning_as_part = false;  // It wants {"type": "thinking", "thinking": ...} as the first part of the content.
  bool knows_developer = false;    // Otherwise it gets that role as "system".
  bool content_as_parts = false;   // It wants [{"type": "text", "text": ...}].
  bool arguments_as_text = false;
  bool null_beside_calls = false;  // It writes tool calls only if the content is null, and not "".
  /// The template writes these after an answer, last first. An answer that was saved with them must not get them twice.
  std::vector<std::string> answer_endings;
};

/// A piece of a chat that is followed through the template.
struct Field {
  enum class Part : uint8_t { kContent, kReasoning, kCallName, kCallArguments, kTool, kDocument, kOther };

  bool in_message() const { return part < Part::kTool; }

  Part part;
  size_t index;            // This is the index of its message, tool or document.
  bool may_vanish;         // It is blank, or is of a kind that templates need not write.
  std::string_view words;  // This is the text of a content or of reasoning.
};

/// A half-open range of offsets.
struct Extent {
  size_t begin, end;
};

/// A rendered chat. Turns are found in its skeleton, which is the text with a zero byte in the place of each piece of
/// the chat's data. Nothing that anyone wrote in a message is in the skeleton, so it cannot pass for a marker.
struct Transcript {
  struct Piece {
    size_t place;  // This is its offset in the skeleton.
    Extent text;
    size_t field;
    /// It shows where a message stands, or a tool or a document does. Ids and names do not, nor does a function's name
    /// that is repeated over the function's result.
    bool is_anchor;
  };

  Transcript(jinja::Text rendered, std::span<const Field> fields, size_t message_count);

  std::string_view text_of(const Piece& piece) const;
  size_t text_offset(size_t place) const;

  jinja::Text text;
  std::string skeleton;
  std::vector<Piece> pieces;
  // The rest are offsets in the skeleton.
  std::vector<std::optional<Extent>> messages;  // Each runs from a message's first anchor to its last.
  std::vector<Extent> generation_blocks;
};

/// A chat in a template's dialect, with its fields marked. All its renderings share the budget. It refers to the chat.
class Conversation {
 public:
  Conversation(const ChatRenderer& renderer, const Chat& chat, const Dialect& dialect, jinja::Budget& budget);

  enum class Ending : uint8_t {
    kNone,
    kPrompt,       // The template is asked for its generation prompt.
    kPlainAnswer,  // An answer without reasoning or tool calls follows, and then a user's message.
  };
  /// Renders the first `count` messages.
  Transcript render(size_t count, Ending ending = Ending::kNone);
  /// Returns nothing if the template refuses those messages.
  std::optional<Transcript> try_render(size_t count, Ending ending = Ending::kNone);

  const ChatRenderer& renderer() const { return renderer_; }
  size_t size() const { return roles_.size(); }
  std::string_view role(size_t message) const { return roles_[message]; }
  bool is_answer(size_t message) const { return roles_[message] == "assistant"; }
  std::span<const Field> fields() const { return fields_; }

 private:
  jinja::Origin add_field(Field field);
  jinja::Value mark(const OrderedJson& json, Field::Part part, size_t index);
  jinja::Value mark_words(std::string_view words, Field::Part part, size_t index);
  jinja::Value mark_content(std::string_view words, size_t index, std::string_view reasoning = "");
  jinja::Value mark_call(const OrderedJson& call, size_t index);
  jinja::Value mark_message(const OrderedJson& message, size_t index);
  jinja::Value stand_in(std::string_view role, size_t index);

  const ChatRenderer& renderer_;
  const Dialect& dialect_;
  jinja::Budget& budget_;
  std::vector<Field> fields_;
  std::vector<std::string_view> roles_;
  std::vector<jinja::Value> messages_;
  jinja::Dict variables_;
};

}  // namespace fsdp::data
