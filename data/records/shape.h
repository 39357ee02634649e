// Which shape a record has, and which of its columns hold what is to be learnt.
#pragma once

#include <cstdint>

#include "data/records/fields.h"

namespace fsdp::data {

inline constexpr Keys kQuestions{"instruction", "prompt", "question", "query", "problem"};
/// Beside a chat or a text, these keys most often hold a question or an answer, and not something else of that name.
inline constexpr Keys kSureQuestions{"instruction", "prompt", "question", "input"};
inline constexpr Keys kSureAnswers{"output", "response", "answer"};

struct RecordShape {
  enum class Kind : uint8_t { kText, kPair, kMessages, kTokens };

  Kind kind;
  const char* key;               // A pair has its question here.
  const char* answer = nullptr;  // Only a pair has one.
};

/// Returns the key of the record's prompt or question, or null.
const char* find_question(const Fields& record);

/// Returns whether --columns names the record's answer, or all of it.
bool names_what_to_learn(const Fields& record);

/// The columns that --columns names decide the shape, and otherwise the record's own do. Throws if there is no shape,
/// or more than one reading.
RecordShape find_shape(const Fields& record);

}  // namespace fsdp::data
