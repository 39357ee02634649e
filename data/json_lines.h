#pragma once

#include <optional>

#include "data/chat/chat_format.h"
#include "data/records.h"
#include "data/token_cache.h"
#include "fsdp/core/data_format.h"

namespace fsdp::data {

struct RecordContents;

/// Encodes JSON Lines as the bytes of Records. Each line holds a text, a completion, a chat or tokens, or else a
/// preference, which becomes two records.
class JsonLinesEncoding final : public Encoding {
 public:
  /// A model whose template is missing or unsupported can still read the other kinds, so that is not an error yet.
  struct Chats {
    std::optional<ChatFormat> format;
    std::string why_not;
  };

  /// Throws if `columns` has a key that means nothing.
  JsonLinesEncoding(const Tokenizer& tokenizer, int32_t end_of_text, Chats chats, const Columns& columns = {});

  uint64_t key() const override;
  size_t next_cut(const TextFile& file, size_t from) const override;
  std::string encode(const TextFile& file, size_t begin, size_t end) const override;

  /// Says how a file's records were read: "2 texts, 7 chats from 'question' and 'answer'. Unused keys: 'id'". Throws
  /// if none of them has a column that --columns names, which only the whole file can show.
  static std::string describe(const Records& records);
  /// Returns whether they are preferences, and throws if only some are.
  static bool has_preferences(const Records& records);

 private:
  Sample encode_record(const RecordContents& record) const;
  Sample encode_chat(const RecordContents& record) const;
  Sample encode_completion(const std::string& prompt, std::string_view completion) const;

  const Tokenizer& tokenizer_;
  int32_t end_of_text_;
  Chats chats_;
  Columns columns_;
};

}  // namespace fsdp::data
