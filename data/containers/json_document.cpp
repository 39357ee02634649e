#include "data/containers/json_document.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "data/lower_case.h"
#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr std::string_view kJsonSpace = " \t\n";

/// A place in a document. It only finds where values end, and leaves it to the parser to judge them.
struct JsonCursor {
  /// Moves past white space, and returns the next character, or 0 at the end.
  char peek() {
    at = std::min(text.find_first_not_of(kJsonSpace, at), text.size());
    return at < text.size() ? text[at] : '\0';
  }

  bool at_end() { return peek() == '\0' && at == text.size(); }

  bool take(char wanted) {
    const bool found = peek() == wanted;
    if (found) ++at;
    return found;
  }

  /// Takes a value, or all that is left if the value has no end.
  std::string_view take_value() {
    const bool is_scalar = std::string_view("{[\"").find(peek()) == std::string_view::npos;
    const size_t begin = at;
    if (is_scalar) at = std::min(text.find_first_of(",]} \t\n", at), text.size());
    deepest = 0;
    for (int64_t depth = 0; !is_scalar && at < text.size() && (depth > 0 || at == begin);) {
      const char next = text[at++];
      if (next == '"') skip_string();
      if (next == '{' || next == '[') deepest = std::max(deepest, ++depth);
      if (next == '}' || next == ']') --depth;
    }
    return text.substr(begin, at - begin);
  }

  /// Takes a key and its colon, and returns the key as it is spelled, without its quotes.
  std::optional<std::string_view> take_key() {
    if (peek() != '"') return {};
    const std::string_view key = take_value();
    return take(':') ? std::optional(key.substr(1, key.size() - 2)) : std::nullopt;
  }

  void skip_string() {
    while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
    at = std::min(at + 1, text.size());
  }

  std::string_view text;
  size_t at = 0;
  int64_t deepest = 0;  // The last value that was taken nests so deep.
};

/// Returns true at a list that starts with a message: an object with a speaker and a content.
bool at_chat(JsonCursor list) {
  if (!list.take('[') || !list.take('{')) return false;
  bool speaker = false, content = false;
  while (const auto spelled = list.take_key()) {
    const std::string key = lower_case(std::string(*spelled));
    speaker |= key == "role" || key == "from";
    content |= key == "content" || key == "value";
    list.take_value();
    list.take(',');
  }
  return speaker && content;
}

bool at_list_of_records(JsonCursor list) {
  return !at_chat(list) && list.take('[') && (list.peek() == '{' || at_chat(list));
}

/// Finds the list in a document such as {"data": [...]}. A list of messages under any key is a record's own.
std::optional<JsonCursor> find_wrapped_list(JsonCursor document, const std::string& name) {
  constexpr std::array<std::string_view, 7> kUsualKeys{"data",    "examples", "instances", "items",
                                                       "records", "rows",     "train"};
  if (!document.take('{')) return {};
  std::optional<JsonCursor> list;
  std::string_view usual_key, other_key;
  size_t members = 0;
  while (const auto key = document.take_key()) {
    const bool holds_records = *key != "messages" && at_list_of_records(document);
    if (holds_records) list = document;
    (holds_records && std::ranges::count(kUsualKeys, *key) > 0 && usual_key.empty() ? usual_key : other_key) = *key;
    ++members;
    document.take_value();
    document.take(',');
  }
  document.take('}');
  if (!document.at_end()) return {};
  require(members == 1 || usual_key.empty(),
          "{0} has its records under \"{1}\", beside other keys such as {2} that may change their meaning. If they do "
          "not, take the records out with jq .{1}",
          name, usual_key, quote(other_key));
  return members == 1 ? list : std::nullopt;
}

struct SyntaxError {
  size_t offset;
  std::string reason;
};

std::optional<SyntaxError> find_syntax_error(std::string_view record) {
  const auto reason_after = [](std::string_view what, std::string_view preamble) {
    what.remove_prefix(what.find(preamble) + preamble.size());
    return std::string(what.substr(0, what.find("; last read")));
  };
  if (Json::accept(record)) return {};
  try {
    std::ignore = Json::parse(record, [](int /*depth*/, auto /*event*/, auto& /*value*/) { return false; });
  } catch (const Json::parse_error& error) {
    return SyntaxError{error.byte - 1, reason_after(error.what(), ": ")};  // The parser's own line is of the record.
  } catch (const Json::exception& error) {
    return SyntaxError{0, reason_after(error.what(), "] ")};
  }
  return {};
}

class JsonDocumentReader {
 public:
  JsonDocumentReader(JsonCursor cursor, const std::string& name, const Writer& write)
      : cursor_(cursor), name_(name), write_(write) {}

  void read_values() {
    while (!cursor_.at_end()) {
      cursor_.peek() == '[' && !at_chat(cursor_) ? read_list() : read_record();
      cursor_.take(',');
    }
  }

  void read_list() {
    cursor_.take('[');
    while (!cursor_.take(']')) {
      read_record();
      if (!cursor_.take(',') && cursor_.peek() != ']') fail_at(cursor_.at, "a comma or ] is missing");
    }
  }

 private:
  void read_record() {
    ++records_;
    if (cursor_.peek() != '{' && cursor_.peek() != '[') {
      fail_at(cursor_.at, R"(a record must start here, and be an object such as {"text": "..."})");
    }
    const size_t begin = cursor_.at;
    const std::string_view record = cursor_.take_value();
    // A missing quote or bracket makes a record seem long and deep, so its syntax is judged first.
    const std::optional<SyntaxError> error = find_syntax_error(record.substr(0, kMaxRecordBytes));
    if (error && error->offset < kMaxRecordBytes) fail_at(begin + error->offset, error->reason);
    require(record.size() <= kMaxRecordBytes,
            "{}, record {}: it is longer than the limit of {}. Divide it into several records", name_, records_,
            format_bytes(kMaxRecordBytes));
    require(cursor_.deepest <= kMaxJsonDepth, "{}, record {}: it nests deeper than the limit of {} levels", name_,
            records_, kMaxJsonDepth);
    line_ = record;
    std::ranges::replace(line_, '\n', ' ');  // Valid JSON has none within its strings.
    write_(line_ += '\n');
  }

  [[noreturn]] void fail_at(size_t offset, std::string_view reason) const {
    require(offset < cursor_.text.size(), "{} ends early, in or after record {}. Write or fetch it again", name_,
            records_);
    const std::string_view before = cursor_.text.substr(0, offset);
    fail("{}, line {}, column {} is not valid JSON: {}. Correct it, or if the file is plain text, add --format text",
         name_, std::ranges::count(before, '\n') + 1, offset - before.rfind('\n'), reason);
  }

  JsonCursor cursor_;
  const std::string& name_;
  const Writer& write_;
  int64_t records_ = 0;
  std::string line_;
};

}  // namespace

bool is_json_document(std::string_view head) {
  JsonCursor start{head};
  const bool is_list = start.peek() == '[';
  if (is_list && !at_chat(start)) return true;
  head = head.substr(start.at, head.find_last_not_of(kJsonSpace) + 1 - start.at);
  if (const size_t line_end = head.find('\n'); line_end != head.npos) {
    return head[head.find_last_not_of(kJsonSpace, line_end)] != (is_list ? ']' : '}');
  }
  // A single line is a record, unless a list of records is all or most of it.
  for (start.take('{'); const auto key = start.take_key(); start.take(',')) {
    const bool holds_records = *key != "messages" && at_list_of_records(start);
    if (2 * start.take_value().size() > head.size() && holds_records) return true;
  }
  return false;
}

void json_to_json_lines(std::string_view text, const std::string& name, const Writer& write) {
  if (const std::optional<JsonCursor> list = find_wrapped_list({text}, name)) {
    JsonDocumentReader(*list, name, write).read_list();
  } else {
    JsonDocumentReader({text}, name, write).read_values();
  }
}

}  // namespace fsdp::data
