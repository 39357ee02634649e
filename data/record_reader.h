// What the keys of one JSON record mean. A key that changes what is to be learnt is honoured or refused.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "data/chat/chat_format.h"
#include "io/json.h"

namespace fsdp::data {

using Message = std::map<std::string, std::string>;

/// A record's contents, before they are tokenized.
struct RecordContents {
  enum class Kind : uint8_t { kText, kCompletion, kChat };

  Kind kind = Kind::kText;
  std::string prompt, completion;  // A text is a completion without a prompt.
  std::vector<Message> chat;
  Chat chat_options;
  bool trained = true;           // It is false if the record says that it is not to be learnt.
  std::set<std::string> unused;  // These keys had no effect.
};

/// `chat_template` is the source of the model's template, which tells which other keys of a chat have an effect.
RecordContents read_record(const Json& record, std::string_view chat_template);

}  // namespace fsdp::data
