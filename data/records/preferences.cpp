#include "data/records/preferences.h"

#include <algorithm>
#include <array>

#include "data/records/cell.h"
#include "data/records/chat_reader.h"
#include "data/records/shape.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr std::array kPairKeys{"chosen", "rejected"};

struct Turns {
  OrderedJson first;
  bool has_question, ends_with_answer;
};

/// Describes the messages in a column, if it has a list of them.
std::optional<Turns> find_turns(Fields record, const char* key) {
  if (key == nullptr) return {};
  const OrderedJson& cell = record[key];
  if (!cell.is_array() && !strip_both(text_of(cell).value_or("")).starts_with('[')) return {};
  try {
    const OrderedJson messages = unpack(cell, key);
    if (messages.empty()) return {};
    std::set<std::string> unused;
    ChatReader chat(record, "", unused);
    chat.add_messages(messages, key);
    return Turns{messages.front(), chat.has_turn_of("user"), chat.ends_with_answer()};
  } catch (const Error&) {
    return {};  // If these are messages at all, reading them as a record will say what is wrong.
  }
}

/// Some datasets have the prompt in a column of its own as well as in both answers. Others go on from a prompt of
/// messages with an answer of several turns.
bool answers_hold_prompt(const Fields& record, const char* prompt) {
  const std::optional<Turns> asked = find_turns(record, prompt), answered = find_turns(record, "chosen");
  if (answered && answered->has_question && (!asked || asked->first == answered->first)) return true;
  if (asked && asked->ends_with_answer) {
    record.refuse({prompt}, "which ends with the assistant's turn, so the answers cannot follow it. Remove that turn");
  }
  return false;
}

/// Answers often begin alike by chance. So a prompt that is null, or has a name that we do not know, must not pass for
/// none.
void refuse_lost_prompt(const Fields& record, const std::set<std::string>& unused) {
  for (const Fields::Field& field : record.all()) {
    require(!field.value->is_null() || std::ranges::count(kQuestions, field.key) == 0,
            "the record has null as its {}. Fill it in, or remove the record", quote(field.name));
    const bool has_words = text_of(*field.value).value_or("").find(' ') != std::string::npos;
    require(!has_words || field.key.empty() || !unused.contains(std::string(field.name)),
            "the record has no prompt, unless {0} is that. Name it with --columns prompt={1}, or as a question in a "
            "chat with instruction={1}. If the answers begin with their prompt, add --columns {1}={2}",
            quote(field.name), field.name, kNoColumn);
  }
}

/// Makes the start that two texts share their prompt. That ends before a space, which belongs to the next word.
void part_shared_start(RecordContents& chosen, RecordContents& rejected, const Fields& record) {
  const std::string& text = chosen.completion;
  size_t shared = std::ranges::mismatch(text, rejected.completion).in1 - text.begin();
  while (shared > 0 && (text[shared] & 0xC0) == 0x80) --shared;
  if (shared > 0 && text[shared - 1] == ' ') --shared;
  require(shared > 0,
          "the record has {}, but no prompt, and its two answers share no start that could be one. Name the prompt's "
          "column with --columns prompt=NAME, or as a question in a chat with instruction=NAME",
          record.list());
  for (RecordContents* answer : {&chosen, &rejected}) {
    answer->kind = RecordContents::Kind::kCompletion;
    answer->prompt = answer->completion.substr(0, shared);
    answer->completion.erase(0, shared);
  }
}

/// Makes the turns that two chats begin with their prompt.
void part_shared_turns(Chat& chosen, Chat& rejected) {
  const size_t most = std::min(chosen.messages.size(), rejected.messages.size());
  bool shares_question = false;
  for (size_t turn = 0; turn < most && chosen.messages[turn] == rejected.messages[turn]; ++turn) {
    shares_question = shares_question || chosen.messages[turn]["role"] == "user";
    chosen.untrained.insert(turn);
    rejected.untrained.insert(turn);
  }
  require(shares_question,
          "the record's two chats differ before the first answer, and a preference is between answers to one prompt. "
          "Make their first turns the same, or remove the record");
}

}  // namespace

bool is_preference(const Fields& record) {
  return !names_what_to_learn(record) && record.first_filled({"chosen", "rejected"}) != nullptr;
}

RecordContents read_preference(const OrderedJson& record, const Columns& columns, std::string_view chat_template) {
  const Fields fields = Fields::of_record(record, columns);
  require(fields.has("chosen") && fields.has("rejected"),
          "the record has {}, and a preference needs both 'chosen' and 'rejected'. Add the other, or name it as in "
          "--columns rejected=NAME. {}",
          fields.list(), kChosenAlone);
  const char* question = find_question(fields);
  const char* earlier_turns =
      question == nullptr ? fields.first_filled({"messages", "conversations", "conversation"}) : nullptr;
  const bool whole_chats = answers_hold_prompt(fields, question != nullptr ? question : earlier_turns);
  const bool whole_texts = !whole_chats && question == nullptr && earlier_turns == nullptr;
  const char* role = whole_chats ? "messages" : whole_texts ? "text" : "completion";

  // Each answer is read as if --columns had named it, and the other is ignored.
  std::array<RecordContents, 2> answers;
  for (size_t i = 0; i < answers.size(); ++i) {
    Columns named = columns;
    for (const char* key : kPairKeys) named[key] = kNoColumn;
    named[role] = fields.column_of(kPairKeys[i]);
    if (whole_chats)
      std::erase_if(named, [](const auto& each) { return each.first == "prompt" || each.first == "instruction"; });
    if (!whole_chats && earlier_turns != nullptr) named["prompt"] = earlier_turns;
    answers[i] = read_answer(record, named, chat_template);
  }
  auto& [chosen, rejected] = answers;
  if (chosen.kind == RecordContents::Kind::kBlank || rejected.kind == RecordContents::Kind::kBlank) return {};
  require(chosen.kind == rejected.kind,
          "one of the record's answers is text, and the other is messages. Give both alike");
  if (whole_chats) part_shared_turns(chosen.chat, rejected.chat);
  std::erase_if(chosen.unused, [&](const std::string& key) { return !rejected.unused.contains(key); });
  if (whole_texts) {
    refuse_lost_prompt(fields, chosen.unused);
    part_shared_start(chosen, rejected, fields);
  }

  chosen.source = chosen.kind == RecordContents::Kind::kChat ? "chats" : "completions";
  for (const auto& [key, column] : columns) {
    if (fields.has(key)) chosen.located.insert(key);
  }
  chosen.rejected = std::make_shared<const RecordContents>(std::move(rejected));
  return std::move(chosen);
}

}  // namespace fsdp::data
