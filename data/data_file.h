#pragma once

#include "data/containers/output.h"
#include "data/containers/table_layout.h"
#include "data/text_file.h"
#include "data/token_stream.h"

namespace fsdp::data {

/// A file as it is stored, and the way to its contents: tokens as they lie in a file, text as UTF-8 with line feeds, or
/// records as JSON Lines.
class DataFile {
 public:
  /// Keeps what a step of a conversion produces, for the next step to read.
  using Scratch = std::function<SharedBytes(const Producer&)>;
  static SharedBytes keep_in_memory(const Producer& produce);

  /// Recognises the file, unless `format` is given. It unpacks and decodes only the start.
  DataFile(SharedBytes stored, std::string name, std::optional<Format> format = {}, const Columns& columns = {});

  const std::string& name() const { return name_; }
  const SharedBytes& stored() const { return stored_; }
  Format format() const { return format_; }
  bool is_tokens() const;
  /// Returns true if the contents may be many times the size of the file.
  bool is_packed() const { return compression_ || is_columnar(); }
  /// Returns words for the log, such as "CSV with semicolons in UTF-16LE, from gzip".
  std::string describe() const;
  /// Returns a hash of the stored bytes and of all else that decides the contents.
  uint64_t key() const;

  /// Returns the contents if they lie in the file as they are.
  std::optional<SharedBytes> contents_in_place() const;
  /// Passes the contents to `write`, in bounded memory.
  void convert(const Scratch& scratch, const Writer& write) const;

  /// Gives the contents the means to name the file's own lines or rows in errors.
  TextFile as_text(SharedBytes contents) const;
  TokenStream as_tokens(const SharedBytes& contents) const;

 private:
  bool is_columnar() const { return format_ == Format::kParquet || format_ == Format::kArrow; }
  bool is_table() const { return format_ == Format::kCsv || format_ == Format::kTsv; }
  bool is_lines() const { return format_ == Format::kText || format_ == Format::kJsonLines; }
  void recognise(std::string_view head, const Columns& columns);
  void recognise_as_text(std::string_view head, const Path& path, const Columns& columns);

  SharedBytes stored_;
  std::string name_;
  std::optional<Format> given_;
  std::optional<std::string_view> compression_;
  Format format_ = Format::kText;
  TableLayout table_;
  std::string encoding_;  // The log adds this: " in UTF-16LE", or nothing for plain UTF-8.
};

}  // namespace fsdp::data
