// Which shape a record has, and which of its columns hold what is to be learnt.
#pragma once

#include <cstdint>

#include "data/records/fields.h"

namespace fsdp::data {

/// Beside a chat or a text, these keys most often hold a question or an answer, and not something else of that name.
inline constexpr Keys kSureQuestions{"instruction", "prompt", "question", "input"};
inline constexpr Keys kSureAnswers{"output", "response", "answer"};

struct RecordShape {
  enum class Kind : uint8_t { kText, kPair, kMessages, kTokens };

  Kind kind;
  const char* key;               // A pair has its question here.
  const char* answer = nullptr;  // Only a pair has one.
};

/// The columns that --columns names decide the shape, and otherwise the record's own do. Throws if there is no shape,
/// or more than one reading.
RecordShape find_shape(const Fields& record);

}  // namespace fsdp::data
