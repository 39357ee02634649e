#pragma once

#include <optional>

#include "data/record_reader.h"
#include "data/records.h"
#include "data/token_cache.h"
#include "fsdp/core/data_format.h"

namespace fsdp::data {

/// Encodes JSON Lines as the bytes of Records. Each line holds a text, a prompt and its completion, or a chat.
class JsonLinesEncoding final : public Encoding {
 public:
  /// A model whose template is missing or unsupported can still read the other kinds, so that is not an error yet.
  struct Chats {
    std::optional<ChatFormat> format;
    std::string why_not;
  };

  JsonLinesEncoding(const Tokenizer& tokenizer, int32_t end_of_text, Chats chats, Columns columns = {})
      : tokenizer_(tokenizer), end_of_text_(end_of_text), chats_(std::move(chats)), columns_(std::move(columns)) {}

  uint64_t key() const override;
  size_t next_cut(const TextFile& file, size_t from) const override;
  std::string encode(const TextFile& file, size_t begin, size_t end) const override;

  /// Says which kinds of record a file had, and which keys were unused: "2 texts, 7 chats. Unused keys: 'id'".
  static std::string describe(const Records& records);

 private:
  Sample encode_record(const RecordContents& record) const;
  Sample encode_completion(const std::string& prompt, std::string_view completion) const;

  const Tokenizer& tokenizer_;
  int32_t end_of_text_;
  Chats chats_;
  Columns columns_;
};

}  // namespace fsdp::data
