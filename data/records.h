#pragma once

#include <functional>
#include <optional>
#include <string>

#include "data/sample.h"
#include "data/shared_bytes.h"

namespace fsdp::data {

/// Samples of uneven lengths, usually mapped from the cache. Each is stored as an int32 count and that many
/// MarkedTokens. Their index is mapped too, unless it is small, so the heap does not grow with them. A cheap handle.
class Records {
 public:
  /// Adds a sample to what will be the constructor's bytes.
  static void append(std::string& bytes, const Sample& sample);
  /// Adds a note on how the samples were read, which is cached with them. It is stored with its count inverted.
  static void append_note(std::string& bytes, std::string note);
  static Records join(std::span<const Records> parts, std::string name);
  /// Error messages call the records `name`.
  Records(SharedBytes bytes, const std::string& name);

  const std::string& name() const { return name_; }
  int64_t size() const { return std::ssize(starts_); }
  std::span<const MarkedToken> operator[](int64_t record) const {
    const int32_t* count = starts_[record];
    return {reinterpret_cast<const MarkedToken*>(count + 1), static_cast<size_t>(*count)};
  }
  /// Returns the notes of the records' files, which select() does not keep. They may be padded with spaces.
  const std::vector<std::string_view>& notes() const { return index_->notes; }
  /// Truncates a record for a model with `length` inputs, after the last target among its first length + 1 tokens.
  std::span<const MarkedToken> cut(int64_t record, int64_t length) const;

  /// Returns the records that are `wanted`, in order. It asks once about each.
  Records select(const std::function<bool(int64_t record)>& wanted, std::string name) const;

  /// Says how many records lose targets to `length`, and how many have none. Returns "" if there are no such.
  std::string describe_losses(int64_t length) const;

 private:
  struct Index {
    std::vector<SharedBytes> files;
    std::optional<SharedBytes> starts;  // It has the address of each record's count, within `files`.
    std::vector<std::string_view> notes;
  };

  static Index scan(SharedBytes bytes, const std::string& name);
  Records(Index index, std::string name);

  std::shared_ptr<const Index> index_;
  std::span<const int32_t* const> starts_;
  std::string name_;
};

}  // namespace fsdp::data
