// What the keys of one record mean. A key that changes what is to be learnt is honoured or refused.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "data/chat/chat.h"
#include "data/sample.h"
#include "fsdp/core/data_format.h"
#include "io/json.h"

namespace fsdp::data {

/// A record's contents, before they are tokenized.
struct RecordContents {
  enum class Kind : uint8_t { kText, kCompletion, kChat, kTokens, kBlank };

  Kind kind = Kind::kBlank;        // A blank record has no words, and is skipped.
  std::string prompt, completion;  // A text is a completion without a prompt.
  Chat chat;
  Sample tokens;
  bool trained = true;  // It is false if the record says that it is not to be learnt.
  /// A preference has its rejected answer here, and is itself the chosen one.
  std::shared_ptr<const RecordContents> rejected;

  /// These are for the log and for errors.
  std::string source;             // The columns that were read, unless they are the kind's usual ones: "'q' and 'a'".
  std::string as_plain_text;      // The --columns that would make this chat a plain completion, if any would.
  std::set<std::string> unused;   // These keys had no effect.
  std::set<std::string> located;  // These keys of --columns name a column that the record has.
};

/// `record` is an object, or a bare list of messages. `columns` is what check_columns() returned. `chat_template` is
/// the source of the model's template, which tells which other keys of a chat have an effect.
RecordContents read_record(const OrderedJson& record, const Columns& columns, std::string_view chat_template);

/// Likewise reads one answer of a preference, which `columns` names.
RecordContents read_answer(const OrderedJson& record, const Columns& columns, std::string_view chat_template);

}  // namespace fsdp::data
