#include "io/json.h"

#include <nlohmann/json.hpp>

#include <unordered_set>
#include <vector>

#include "fsdp/core/format.h"
#include "io/text.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

/// A first pass that builds nothing, so that a bad document is refused before memory is spent on it.
class Validator final : public nlohmann::json_sax<Json> {
 public:
  Validator(std::string_view origin, bool one_line) : origin_(origin), one_line_(one_line) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) fail("{} has the key {} twice", origin_, quote(name));
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view what = error.what();
    what.remove_prefix(what.find("] ") + 2);  // The library's own code for the error.
    constexpr std::string_view kFirstLine = "parse error at line 1, ";
    if (one_line_ && what.starts_with(kFirstLine)) what.remove_prefix(kFirstLine.size());
    fail("{} is not valid JSON: {}", origin_, what.substr(0, what.find("; last read")));
  }

 private:
  bool enter() {
    require(keys_.size() < kMaxJsonDepth, "{} nests deeper than the limit of {} levels", origin_, kMaxJsonDepth);
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view origin_;
  bool one_line_;  // Such a text may be any line of a file, and only the caller knows which.
  std::vector<std::unordered_set<std::string>> keys_;
};

}  // namespace

Json parse_json_object(std::string_view text, std::string_view origin) {
  // The parser would take a zero byte for the end, and ignore the rest.
  require(text.find('\0') == std::string_view::npos, "{} is not valid JSON: it has a zero byte", origin);
  Validator validator(origin, text.find('\n') == std::string_view::npos);
  Json::sax_parse(text, &validator);
  Json json = Json::parse(text);
  require(json.is_object(), "{} holds a JSON {}, and an object is needed", origin, json.type_name());
  return json;
}

Json read_json_object(const Path& path, int64_t max_bytes) {
  const std::string text = read_text(path, max_bytes);
  try {
    return parse_json_object(text, path.string());
  } catch (const Error& error) {
    fail("{}. Correct the file, or fetch it again", error.what());
  }
}

}  // namespace fsdp
