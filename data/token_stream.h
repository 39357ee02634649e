#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/shared_bytes.h"

namespace fsdp::data {

/// A sequence of tokens of 1, 2, 4 or 8 bytes each, from one file or from several end to end. A cheap handle.
class TokenStream {
 public:
  /// Returns true if the bytes start with llm.c's header.
  static bool has_header(std::string_view bytes);
  /// Reads a token file. Without llm.c's header its tokens have `width` bytes, or else must look like uint16.
  static TokenStream parse(const SharedBytes& file, const std::string& name, std::optional<int> width = {});
  static TokenStream join(std::span<const TokenStream> streams, std::string name);

  /// The bytes are aligned to `width`. Error messages call the stream `name`.
  TokenStream(SharedBytes bytes, int width, std::string name);
  TokenStream(std::vector<int32_t> tokens, std::string name);

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }
  /// Returns the size in bytes of each token of the first file.
  int width() const { return parts_.front().width; }
  /// Returns true if some tokens are read from a file that its owner may write to.
  bool may_change() const;
  /// Tells streams apart without reading all of them.
  std::string fingerprint() const;

  TokenStream slice(int64_t first, int64_t count, std::string name) const;

  /// Throws if a token is outside the vocabulary, or if its file has been written to.
  void read(int64_t first, std::span<int32_t> tokens, int64_t vocabulary) const;
  /// Throws as read() would, for any of these tokens.
  void check(int64_t first, int64_t count, int64_t vocabulary) const;

 private:
  /// One file's tokens.
  struct Part {
    int64_t size() const { return static_cast<int64_t>(bytes.size()) / width; }
    void read(int64_t first, std::span<int32_t> tokens, int64_t vocabulary) const;

    SharedBytes bytes;
    int width;
    std::string name;
  };

  std::vector<Part> parts_;
  int64_t first_ = 0;  // A slice starts so many tokens into the parts.
  int64_t size_;
  std::string name_;
};

}  // namespace fsdp::data
