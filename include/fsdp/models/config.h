#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::models {

inline constexpr const char* kConfigFile = "config.json";

/// A config may ask for at most this many layers, and for no other size above kMaxExtent.
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxExtent = int64_t{1} << 24;

/// Reads a Hugging Face config.json. A key that is absent or null has its fallback, and a wrong value is an error that
/// names the file and the key. A Config is a cheap handle.
class Config {
 public:
  /// Makes a config with no keys.
  Config();
  /// Parses the text of a JSON object. `origin`, such as the file's path, starts the error messages.
  static Config parse(std::string_view json, std::string origin);

  /// Returns the object as JSON text.
  std::string json() const;
  const std::string& origin() const;

  bool empty() const;
  bool has(const char* key) const;
  /// Returns the object under `key`, which is empty by default.
  Config section(const char* key) const;
  std::vector<std::string> keys() const;
  /// Returns a copy that also has those keys of the JSON object `defaults` that this one lacks. A null stays null.
  Config with_defaults(std::string_view defaults) const;

  /// Returns a whole number from 1 to `most`. transformers knows some settings by several keys, and the first of them
  /// that is present counts.
  int64_t count(std::initializer_list<const char*> keys, int64_t fallback, int64_t most = kMaxExtent) const;
  /// Returns a whole number from 0 to kMaxExtent.
  int64_t count_or_zero(const char* key, int64_t fallback) const;
  /// Returns a number from 0 to below `bound`.
  float number(const char* key, float fallback, float bound) const;
  /// Returns a number above 0. Without a fallback, the key must be present.
  double positive(const char* key, std::optional<double> fallback = {}) const;
  /// Returns an index below `count`. As in Python, a negative index counts from the end.
  std::optional<int32_t> index(const char* key, int32_t count) const;
  bool flag(const char* key, bool fallback) const;
  std::string text(const char* key, std::string_view fallback) const;
  std::vector<std::string> texts(const char* key) const;
  std::vector<double> numbers(const char* key) const;

  /// Throws an Error which says that the value of `key` must be what is `expected`.
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;
  /// Throws likewise for a value that is right in transformers, but that the model does not support.
  [[noreturn]] void refuse_other_than(const char* key, std::string_view supported) const;

 private:
  struct Object;
  explicit Config(Object object);

  std::shared_ptr<const Object> object_;
};

}  // namespace fsdp::models
