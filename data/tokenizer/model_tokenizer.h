#pragma once

#include <map>
#include <memory>

#include "data/chat/chat_template.h"
#include "data/tokenizer/tokenizer.h"
#include "fsdp/models.h"
#include "fsdp/tokenizer.h"
#include "io/json.h"

namespace fsdp::data {

/// How a model reads text, from the files beside its weights. A model without a tokenizer reads bytes. Files are parsed
/// only when they are needed, so that one which is unsupported still goes into the export of a run on token files.
class ModelTokenizer {
 public:
  /// Reads the files at once, since the folder may be gone when training ends.
  ModelTokenizer(const models::ModelSource& source, int64_t vocabulary, fsdp::Tokenizer::Warn warn);
  /// Takes what files() gave, with the model's config.json among them. Messages name `folder` as their place.
  explicit ModelTokenizer(std::map<std::string, std::string> files, Path folder = {});

  /// Throws if the model's tokenizer is unsupported, and warns if the model may have had one that is missing.
  const Tokenizer& tokenizer();
  /// Returns whether tokenizer() has tokens that tokenizer.json lacks, since the files beside it declare them.
  bool amends_tokenizer_file();
  /// Returns the token that ends a record.
  int32_t end_of_text();
  /// Returns the tokens that end generation.
  std::vector<int32_t> stop_tokens();
  /// Returns the spellings of eos_token and the like, by those names.
  std::map<std::string, std::string> special_tokens() const;
  /// Returns the chat templates by name, from where transformers takes them.
  std::map<std::string, std::string> named_templates() const;
  ChatTemplate chat_template();
  /// Returns the added tokens that end the assistant's turns, if the model can write chats.
  std::vector<int32_t> end_of_turn();
  /// Makes a Jinja file, or "chatml", the model's only chat template, in files() too. Generation then stops where that
  /// template ends a turn.
  void replace_chat_template(const std::string& file_or_chatml);
  /// Makes generation_config.json name every token that ends a record or an assistant's turn, since transformers stops
  /// at no others. A base model's often names only the end of a text. Returns false if it named them all already.
  bool stop_where_records_end();

  /// Returns the model's own files, and those that transformers needs to read bytes as this did.
  const std::map<std::string, std::string>& files() const { return files_; }
  /// Returns one of them, parsed, or an empty object if there is no such file.
  Json read_object(const char* name) const;

 private:
  /// Returns one of files() as plain UTF-8.
  std::string text_of(const std::string& name) const;
  std::string chatml_template();
  std::vector<int32_t> configured_stop_tokens() const;

  Path folder_;
  Path template_file_;  // Messages name a template by this, if it has replaced the model's own.
  std::string hub_name_;
  models::Config config_;
  int64_t vocabulary_;
  bool has_weights_;
  fsdp::Tokenizer::Warn warn_;  // It may be empty.
  std::map<std::string, std::string> files_;
  std::shared_ptr<const Tokenizer> tokenizer_;
};

}  // namespace fsdp::data
