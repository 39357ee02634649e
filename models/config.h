#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace fsdp::models {

/// The most layers, and the most of any other size, that a config may ask for.
inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxExtent = int64_t{1} << 24;

/// A Hugging Face config.json. A key that is absent or null has its default; a wrong value is an error that names it.
class Config {
 public:
  /// `origin` starts the error messages.
  Config(Json json, std::string origin);

  const Json& json() const { return *json_; }
  const std::string& origin() const { return origin_; }

  bool empty() const;
  bool has(const char* key) const { return find(key) != nullptr; }
  /// The object under `key`, which is empty by default.
  Config section(const char* key) const;

  /// From 1 to `most`. transformers knows some keys by several names, of which the first present counts.
  int64_t count(std::initializer_list<const char*> keys, int64_t fallback, int64_t most) const;
  /// At least 0 and below `bound`.
  float number(const char* key, float fallback, float bound) const;
  /// Above 0. Without a fallback, it must be present.
  double positive(const char* key, std::optional<double> fallback = {}) const;
  /// One of `count` places. As in Python, a negative one counts from the end.
  std::optional<int32_t> index(const char* key, int32_t count) const;
  bool flag(const char* key, bool fallback) const;
  std::string text(const char* key, std::string_view fallback) const;
  std::vector<std::string> texts(const char* key) const;
  std::vector<double> numbers(const char* key) const;

  /// Throws that the value of `key` is not among those `expected`.
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;
  /// The same for a value that is right in transformers, but not supported.
  [[noreturn]] void refuse_other_than(const char* key, std::string_view supported) const;

 private:
  const Json* find(const char* key) const;

  std::shared_ptr<const Json> json_;
  std::string origin_;
  std::string prefix_;  // Of a section's keys, in messages.
};

}  // namespace fsdp::models
