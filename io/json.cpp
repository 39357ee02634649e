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
class Validator : public nlohmann::json_sax<Json> {
 public:
  explicit Validator(std::string_view origin) : origin_(origin) {}

  void read(std::string_view text) {
    // The parser would take a zero byte for the end, and ignore the rest.
    require(text.find('\0') == std::string_view::npos, "{} is not valid JSON: it has a zero byte", origin_);
    one_line_ = text.find('\n') == std::string_view::npos;
    Json::sax_parse(text, this);
  }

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
  bool one_line_ = false;  // Such a text may be any line of a file, and only the caller knows which.
  std::vector<std::unordered_set<std::string>> keys_;
};

/// Builds a value as it is validated. OrderedJson's own parser searches an object for each new key, and copies all of
/// its values whenever it grows, so this one makes an object only when it ends.
class OrderedBuilder final : public Validator {
 public:
  using Validator::Validator;

  OrderedJson take() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool start_object(size_t size) override { return Validator::start_object(size) && open(); }
  bool start_array(size_t size) override { return Validator::start_array(size) && open(); }
  bool end_array() override { return Validator::end_array() && add(close().values); }

  bool key(string_t& name) override {
    open_.back().keys.push_back(name);
    return Validator::key(name);
  }

  bool end_object() override {
    auto [keys, values] = close();
    OrderedJson::object_t members;
    members.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) members.emplace_back(std::move(keys[i]), std::move(values[i]));
    return Validator::end_object() && add(std::move(members));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    OrderedJson::array_t values;
  };

  bool add(OrderedJson value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  std::vector<Container> open_ = std::vector<Container>(1);  // The first receives the whole value.
};

}  // namespace

OrderedJson parse_ordered_json(std::string_view text, std::string_view origin) {
  OrderedBuilder builder(origin);
  builder.read(text);
  return builder.take();
}

Json parse_json_object(std::string_view text, std::string_view origin) {
  Validator(origin).read(text);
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
