#include "data/records/record_reader.h"

#include <algorithm>

#include "data/records/cell.h"
#include "data/records/chat_reader.h"
#include "data/records/marks.h"
#include "data/records/preferences.h"
#include "data/records/shape.h"
#include "data/records/token_reader.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr Keys kSystemKeys{"system", "system_prompt", "system_message"};
constexpr Keys kReasoningKeys{"reasoning", "reasoning_content", "thinking"};

bool is_indexed_column(const OrderedJson& value) {
  return value.is_object() && !value.empty() &&
         value.begin().key().find_first_not_of("0123456789") == std::string::npos;
}

/// Reads one record by its shape, and refuses the other keys that would have changed it.
class RecordReader {
 public:
  RecordReader(Fields record, std::string_view chat_template, bool of_preference = false)
      : record_(std::move(record)), chat_template_(chat_template), of_preference_(of_preference) {}

  RecordContents read() && {
    const RecordShape shape = find_shape(record_);
    switch (shape.kind) {
      case RecordShape::Kind::kText: read_text(); break;
      case RecordShape::Kind::kPair: read_pair(shape.key, shape.answer); break;
      case RecordShape::Kind::kMessages: read_chat(shape.key); break;
      case RecordShape::Kind::kTokens: read_ids(); break;
    }
    if (contents_.kind == kBlank) return {};
    if (contents_.kind != kTokens) refuse_masks(record_);
    if (contents_.kind == kCompletion || contents_.kind == kChat) {
      record_.refuse({"labels"}, "but the targets are found from the words. Give 'input_ids' for the labels");
    }
    if (contents_.kind != kText || (record_.has("label") && record_["label"] == false)) refuse_beside_answer(record_);
    contents_.trained = take_trained(record_).value_or(true);
    record_.add_untaken(contents_.unused);
    for (const Fields::Field& field : record_.all()) {
      if (!record_.is_named(field.key)) continue;
      require(field.taken || is_blank(*field.value),
              "--columns names {} as the {}, and a record of this shape has no use for that. Leave it out",
              quote(field.name), field.key);
      contents_.located.insert(field.key);
    }
    return std::move(contents_);
  }

 private:
  using enum RecordContents::Kind;

  /// Keys such as "system" are only a copy if the text has their words already. Otherwise those words would be lost.
  void refuse_left_out(Keys keys, std::string_view text, std::string_view remedy) const {
    for (const char* key : keys) {
      if (record_.filled(key) && !is_within(record_[key], text)) {
        record_.refuse({key}, fmt::format("which the model would never see. {}", remedy));
      }
    }
  }

  void refuse_tools(std::string_view remedy) const {
    record_.refuse({"tools", "functions", "tool_calls", "function_call", "documents"},
                   fmt::format("which only a chat can have. {}", remedy));
  }

  /// Returns the value of --columns that gives two of the record's columns other roles. Naming the answer of a
  /// preference would make that all that is learnt.
  std::string renaming(const char* as_question, const char* question, const char* as_answer, const char* answer) const {
    return fmt::format("{}={}", as_question, record_.column_of(question)) +
           (of_preference_ ? "" : fmt::format(",{}={}", as_answer, record_.column_of(answer)));
  }

  /// `usual` is the source that goes without saying.
  void set_kind(RecordContents::Kind kind, const std::vector<const char*>& keys, std::string_view usual) {
    contents_.kind = kind;
    std::string& source = contents_.source;
    for (const char* const& key : keys) {
      source += (source.empty() ? "" : &key == &keys.back() ? " and " : ", ") + quote(record_.column_of(key));
    }
    if (source == usual) source.clear();
  }

  void read_ids() {
    contents_.tokens = read_tokens(record_);
    if (!contents_.tokens.tokens.empty()) set_kind(kTokens, {"input_ids"}, "'input_ids'");
  }

  void read_text() {
    contents_.completion = record_.take_text("text");
    if (!is_empty(record_["text"])) set_kind(kText, {"text"}, "'text'");
    if (record_.is_named("text")) return;
    const std::string& text = contents_.completion;
    constexpr std::string_view kRemedy = "Write it into the text, name what to learn with --columns";
    refuse_tools("Give the chat as 'messages'");
    refuse_left_out(kSureQuestions, text, kRemedy);
    refuse_left_out(kSystemKeys, text, kRemedy);
    refuse_left_out({"output", "response", "answer", "completion", "summary"}, text, kRemedy);
    if (record_.has("target") && !number_of(record_["target"])) refuse_left_out({"target"}, text, kRemedy);
  }

  void read_chat(const char* key) {
    ChatReader chat(record_, chat_template_, contents_.unused);
    chat.add_messages(record_.take_unpacked(key), record_.spelled(key));
    // Many datasets repeat the user's turn under such a key, and not always to the letter.
    if (!chat.has_turn_of("user")) refuse_left_out(kSureQuestions, chat.said(), "Add it as the user's turn");
    if (!chat.ends_with_answer()) {
      record_.refuse({"completion", "response", "output", "answer"},
                     fmt::format("which the model would never see. Learn it with --columns prompt={},completion=NAME",
                                 record_.column_of(key)));
    }
    refuse_left_out({"context", "history"}, chat.said(), "Write it into a message");
    finish_chat(std::move(chat));
    set_kind(kChat, {key}, "'messages'");
  }

  /// Only strings that are called a prompt and a completion are plain text. Any other pair is a question to an
  /// assistant and its answer, which have nothing to part them but a chat's template.
  void read_pair(const char* question, const char* answer) {
    if (is_empty(record_[question]) && is_empty(record_[answer])) return;
    const auto asked = find_messages(record_[question], record_.spelled(question), /*is_answer=*/false);
    const auto answered = find_messages(record_[answer], record_.spelled(answer), /*is_answer=*/true);
    if (!asked && !answered) {
      if (std::string_view(question) == "prompt" && std::string_view(answer) == "completion") return read_completion();
      contents_.as_plain_text = renaming("prompt", question, "completion", answer);
    }

    ChatReader chat(record_, chat_template_, contents_.unused);
    if (record_.filled("history")) {
      chat.add_messages(record_.take_unpacked("history"), record_.spelled("history"), ChatReader::Part::kHistory);
    }
    record_.take(question);
    record_.take(answer);
    if (asked) {
      chat.add_messages(*asked, record_.spelled(question), ChatReader::Part::kPrompt);
    } else {
      chat.add_turn("user", {.text = take_question(question)});
    }
    if (answered) {
      chat.add_messages(*answered, record_.spelled(answer));
    } else {
      chat.add_turn("assistant", take_answer(answer));
    }
    const std::string said = chat.said();
    refuse_left_out({"context", "passage", "choices", "options", "b", "option_b", "choice_b"}, said,
                    "Write it into the question");
    if (std::string_view(question) != "input") refuse_left_out({"input"}, said, "Write it into the question");
    finish_chat(std::move(chat));
    set_kind(kChat, {question, answer}, "");
  }

  /// Alpaca's "input" and Dolly's "context" follow the instruction, after a blank line.
  std::string take_question(std::string_view key) {
    std::string question = record_.take_text(key);
    require(key != "input" || !question.empty(),
            "the record has an answer, but no instruction and an empty input. Add the question, or remove the record");
    const bool has_input = key != "input" && record_.has("input") && !is_empty(record_["input"]);
    const char* more = has_input ? "input" : record_.first_filled({"context"});
    if (more == nullptr || (key != "instruction" && !record_.is_named(more) && is_within(record_[more], question)))
      return question;
    return (strip_both(question).empty() ? "" : question + "\n\n") + record_.take_text(more);
  }

  Content take_answer(const char* key) {
    Content answer{.text = record_.take_text(key)};
    const char* reasoning = record_.first_filled(kReasoningKeys);
    if (reasoning == nullptr) return answer;
    const OrderedJson& value = record_[reasoning];
    if (number_of(value) || value == "on" || value == "off") {
      record_.refuse({reasoning}, "which is a switch, and not the reasoning itself. Put it in 'chat_template_kwargs'");
    }
    // An answer may have its reasoning written out already.
    if (!is_within(record_[reasoning], answer.text)) answer.reasoning = record_.take_text(reasoning);
    return answer;
  }

  void finish_chat(ChatReader chat) {
    const std::string said = chat.said();
    refuse_left_out({"system_prompt", "system_message"}, said, "Write it into the system message");
    refuse_left_out(kReasoningKeys, said, "Move it into the assistant's turn");
    contents_.chat = std::move(chat).finish();
  }

  void read_completion() {
    contents_.prompt = record_.take_text("prompt");
    contents_.completion = record_.take_text("completion");
    set_kind(kCompletion, {"prompt", "completion"}, "'prompt' and 'completion'");
    const std::string as_chat =
        "Read the pair as a chat with --columns " + renaming("instruction", "prompt", "output", "completion");
    refuse_tools(as_chat);
    refuse_left_out(kSystemKeys, contents_.prompt, as_chat);
    refuse_left_out({"input", "context", "history"}, contents_.prompt, as_chat);
    refuse_left_out({"instruction"}, contents_.prompt, "Write it into the prompt");
    refuse_left_out({"reasoning", "reasoning_content"}, contents_.completion, as_chat);
  }

  Fields record_;
  std::string_view chat_template_;
  bool of_preference_;
  RecordContents contents_;
};

}  // namespace

RecordContents read_record(const OrderedJson& record, const Columns& columns, std::string_view chat_template) {
  require(record.is_structured(),
          "the line holds a JSON {}, and a record is an object. If the file is plain text, add --format text",
          record.type_name());
  if (std::all_of(record.begin(), record.end(), is_empty)) return {};
  require(
      !record.is_object() || !std::all_of(record.begin(), record.end(), is_indexed_column),
      "the record holds whole columns, as pandas writes them by default. Save it with to_json(path, orient='records')");
  const OrderedJson wrapped = record.is_object() ? OrderedJson() : OrderedJson{{"messages", record}};
  Fields fields = Fields::of_record(record.is_object() ? record : wrapped, columns);
  if (record.is_object() && is_preference(fields)) return read_preference(record, columns, chat_template);
  return RecordReader(std::move(fields), chat_template).read();
}

RecordContents read_answer(const OrderedJson& record, const Columns& columns, std::string_view chat_template) {
  return RecordReader(Fields::of_record(record, columns), chat_template, /*of_preference=*/true).read();
}

}  // namespace fsdp::data
