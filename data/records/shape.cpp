#include "data/records/shape.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "data/records/cell.h"
#include "data/records/token_reader.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

using ShapeKind = RecordShape::Kind;

constexpr Keys kAnswers{"output", "response", "completion", "answer", "solution"};

const char* first_named(const Fields& record, Keys keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return record.is_named(key); });
  return found == keys.end() ? nullptr : *found;
}

/// A table that mixes shapes has empty columns in each row.
bool has_pair(const Fields& record, const char* question, const char* answer) {
  if (question == nullptr || answer == nullptr || !record.has(question) || !record.has(answer)) return false;
  return !is_empty(record[question]) || !is_empty(record[answer]);
}

/// Such a key may also hold an id or a transcript.
const char* find_list(const Fields& record, Keys keys) {
  const char* key = record.first_filled(keys);
  if (key == nullptr) return nullptr;
  const bool is_list = record[key].is_array() || strip_both(text_of(record[key]).value_or("")).starts_with('[');
  return is_list ? key : nullptr;
}

/// Returns the one of `keys` that the record has, or else one of `rarer`, or null. `usual` is its key in --columns.
const char* find_one(const Fields& record, Keys keys, Keys rarer, const char* usual) {
  const char* found = record.first_filled(keys);
  for (const char* other : keys) {
    if (found == nullptr || !record.filled(other) || record[other] == record[found]) continue;
    fail("the record has both {} and {}, and either could be its {}. Choose one, as in --columns {}={}",
         record.spelled(found), record.spelled(other), usual, usual, found);
  }
  if (found == nullptr) found = record.first_filled(rarer);
  if (found == nullptr) found = record.first_of(keys);
  return found != nullptr ? found : record.first_of(rarer);
}

const char* find_answer(const Fields& record) {
  if (const char* key = first_named(record, {"output", "completion"})) return key;
  return find_one(record, kAnswers, {"assistant", "target", "targets"}, "output");
}

std::optional<RecordShape> find_named_shape(const Fields& record) {
  if (record.is_named("input_ids")) return {{ShapeKind::kTokens, "input_ids"}};
  if (record.is_named("messages")) return {{ShapeKind::kMessages, "messages"}};
  if (record.is_named("text")) return {{ShapeKind::kText, "text"}};
  if (first_named(record, {"prompt", "completion", "instruction", "output"}) == nullptr) return {};
  // If a half is missing, reading it will say so.
  const char *question = find_question(record), *answer = find_answer(record);
  if (question == nullptr) question = record.is_named("output") ? "instruction" : "prompt";
  if (answer == nullptr) answer = record.is_named("instruction") ? "output" : "completion";
  return {{ShapeKind::kPair, question, answer}};
}

/// Alpaca and its like have a "text" that is their other columns, written out in some other model's template.
RecordShape text_or_its_parts(const Fields& record) {
  const std::string text = text_of(record["text"]).value_or("");
  const char *question = record.first_filled(kSureQuestions), *answer = record.first_of(kSureAnswers);
  if (question == nullptr || answer == nullptr) return {ShapeKind::kText, "text"};
  if (is_within(record[question], text) && is_within(record[answer], text)) return {ShapeKind::kPair, question, answer};
  if (record.filled(answer)) {
    record.refuse({"text"},
                  "as well as a question and an answer, so it is unclear what to learn. To learn whole texts, add "
                  "--columns text=text. To learn the answers, remove the key");
  }
  return {ShapeKind::kText, "text"};
}

[[noreturn]] void refuse_shapeless(const Fields& record, const char* question, const char* answer) {
  require(!record.has("role") && !(record.has("from") && record.has("value")),
          "the record is a single message, and a chat is a list of them. Put each chat's list under 'messages'");
  // A row that lacks a value needs that value, and not other names for its columns.
  for (const Fields::Field& field : record.all()) {
    const auto is_among = [&](Keys keys) { return std::ranges::find(keys, field.key) != keys.end(); };
    const bool completes = is_among({"text", "messages", "conversations"}) ||
                           (question != nullptr && is_among(kAnswers)) || (answer != nullptr && is_among(kQuestions));
    require(!completes || !field.value->is_null(), "the record has null as its {}. Fill it in, or remove the record",
            quote(field.name));
  }
  fail(
      "the record has {}, and it is unclear what to learn from that. Name its columns: --columns text=NAME for a "
      "whole text, prompt=NAME,completion=NAME for a text to continue, instruction=NAME,output=NAME for a "
      "question and its answer in a chat, messages=NAME for a whole chat, or prompt=NAME,chosen=NAME,rejected=NAME for "
      "a preference. If the file is plain text, add --format text",
      record.list());
}

}  // namespace

const char* find_question(const Fields& record) {
  if (const char* key = first_named(record, {"instruction", "prompt"})) return key;
  // Without an assistant, a user is more likely an author's name.
  return record.has("assistant") ? find_one(record, kQuestions, {"user", "human", "input"}, "instruction")
                                 : find_one(record, kQuestions, {"input", "inputs"}, "instruction");
}

bool names_what_to_learn(const Fields& record) {
  return first_named(record, {"input_ids", "messages", "text", "completion", "output"}) != nullptr;
}

RecordShape find_shape(const Fields& record) {
  using enum RecordShape::Kind;
  if (const std::optional<RecordShape> named = find_named_shape(record)) return *named;
  if (record.filled("input_ids") && record.first_filled(kTargetKeys) != nullptr) return {kTokens, "input_ids"};
  if (record.filled("messages")) return {kMessages, "messages"};
  if (has_pair(record, "prompt", "completion")) return {kPair, "prompt", "completion"};
  if (const char* key = find_list(record, {"conversations", "conversation"})) return {kMessages, key};
  if (record.filled("text")) return text_or_its_parts(record);
  const char *question = find_question(record), *answer = find_answer(record);
  if (has_pair(record, question, answer)) return {kPair, question, answer};
  if (record.filled("input_ids")) return {kTokens, "input_ids"};
  if (const char* key = find_list(record, {"chat", "dialog", "dialogue"})) return {kMessages, key};

  // What remains is empty, or is not of the type that it should be.
  if (record.has("text")) return {kText, "text"};
  if (question != nullptr && answer != nullptr) return {kPair, question, answer};
  if (const char* key = record.first_of({"messages", "conversations", "conversation"})) return {kMessages, key};
  refuse_shapeless(record, question, answer);
}

}  // namespace fsdp::data
