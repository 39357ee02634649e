#include <nlohmann/json.hpp>

#include <algorithm>

#include "fsdp/core/format.h"
#include "fsdp/models/config.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::models {

struct Config::Object {
  /// Returns null for a key that is absent or null.
  const Json* find(const char* key) const {
    const auto found = json.find(key);
    return found == json.end() || found->is_null() ? nullptr : &*found;
  }

  Json json;
  std::string origin;
  std::string prefix;  // Messages put it before a section's keys.
};

Config::Config() : Config(Object{.json = Json::object(), .origin = kConfigFile}) {}

Config::Config(Object object) : object_(std::make_shared<const Object>(std::move(object))) {}

Config Config::parse(std::string_view json, std::string origin) {
  Json parsed = parse_json_object(json, origin);
  return Config(Object{.json = std::move(parsed), .origin = std::move(origin)});
}

std::string Config::json() const { return object_->json.dump(); }

const std::string& Config::origin() const { return object_->origin; }

bool Config::has(const char* key) const { return object_->find(key) != nullptr; }

void Config::refuse(const char* key, std::string_view expected) const {
  const Json* value = object_->find(key);
  const std::string shown =
      value == nullptr ? "missing" : quote(value->is_string() ? value->get<std::string>() : value->dump());
  fail("{}: {}{} is {}, and must be {}", origin(), object_->prefix, key, shown, expected);
}

void Config::refuse_other_than(const char* key, std::string_view supported) const {
  refuse(key, fmt::format("{}, since nothing else is supported", supported));
}

bool Config::empty() const { return object_->json.empty(); }

Config Config::section(const char* key) const {
  const Json* value = object_->find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "an object");
  return Config(Object{.json = value != nullptr ? *value : Json::object(),
                       .origin = origin(),
                       .prefix = fmt::format("{}{}.", object_->prefix, key)});
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : object_->json.items()) keys.push_back(entry.key());
  return keys;
}

Config Config::with_defaults(std::string_view defaults) const {
  Json merged = parse_json_object(defaults, "the defaults of a config");
  merged.update(object_->json);
  return Config(Object{.json = std::move(merged), .origin = origin(), .prefix = object_->prefix});
}

int64_t Config::count_or_zero(const char* key, int64_t fallback) const {
  const Json* value = object_->find(key);
  return value != nullptr && *value == 0 ? 0 : count({key}, fallback);
}

int64_t Config::count(std::initializer_list<const char*> keys, int64_t fallback, int64_t most) const {
  for (const char* key : keys) {
    const Json* value = object_->find(key);
    if (value == nullptr) continue;
    if (!value->is_number_integer() || *value < 1 || *value > most) {
      refuse(key, fmt::format("a whole number from 1 to {}", most));
    }
    return value->get<int64_t>();
  }
  return fallback;
}

float Config::number(const char* key, float fallback, float bound) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return fallback;
  if (!value->is_number() || *value < 0 || *value >= bound)
    refuse(key, fmt::format("a number from 0 to below {}", bound));
  return value->get<float>();
}

double Config::positive(const char* key, std::optional<double> fallback) const {
  const Json* value = object_->find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number() || value->get<double>() <= 0) refuse(key, "a number above 0");
  return value->get<double>();
}

std::optional<int32_t> Config::index(const char* key, int32_t count) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return {};
  if (!value->is_number_integer() || value->get<double>() < -count || value->get<double>() >= count) {
    refuse(key, fmt::format("null or a whole number below {}", count));
  }
  return (value->get<int32_t>() + count) % count;
}

bool Config::flag(const char* key, bool fallback) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "true or false");
  return value->get<bool>();
}

std::string Config::text(const char* key, std::string_view fallback) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return std::string(fallback);
  if (!value->is_string()) refuse(key, "a string");
  return value->get<std::string>();
}

std::vector<std::string> Config::texts(const char* key) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) refuse(key, "a list of strings");
  return value->get<std::vector<std::string>>();
}

std::vector<double> Config::numbers(const char* key) const {
  const Json* value = object_->find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_number)) refuse(key, "a list of numbers");
  return value->get<std::vector<double>>();
}

}  // namespace fsdp::models
