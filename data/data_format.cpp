#include "data/data_format.h"

#include <algorithm>
#include <vector>

#include "data/lower_case.h"
#include "data/token_stream.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

using Pieces = std::vector<std::string_view>;

constexpr size_t kLinesToJudge = 20;
constexpr std::string_view kOrAsText = "To train on it as it is, punctuation and all, add --format text";

std::string_view trimmed(std::string_view text, std::string_view edges = " \t\n") {
  text.remove_prefix(std::min(text.find_first_not_of(edges), text.size()));
  return text.substr(0, text.find_last_not_of(edges) + 1);
}

/// Returns the first pieces between separators. A separator does not count between two `quote` characters.
Pieces first_pieces(std::string_view text, char separator, std::optional<char> quote, size_t most) {
  Pieces pieces;
  bool quoted = false;
  for (size_t at = 0, start = 0; at <= text.size() && pieces.size() < most; ++at) {
    if (at < text.size() && text[at] == quote) quoted = !quoted;
    if (at < text.size() && (quoted || text[at] != separator)) continue;
    pieces.push_back(text.substr(start, at - start));
    start = at + 1;
  }
  return pieces;
}

Pieces first_lines(std::string_view text, std::optional<char> quote = {}) {
  Pieces lines = first_pieces(text, '\n', quote, kLinesToJudge);
  std::erase_if(lines, [](std::string_view line) { return trimmed(line).empty(); });
  return lines;
}

/// Python prints its dictionaries with single quotes. Those are records too, though broken ones.
bool starts_object(std::string_view text) {
  text = trimmed(text);
  return text.starts_with('{') && trimmed(text.substr(1)).find_first_of("\"'") == 0;
}

bool starts_array_of_objects(std::string_view text) { return text.starts_with('[') && starts_object(text.substr(1)); }

/// A title or a comment above the records does not make them prose.
bool looks_like_records(std::string_view text) {
  const Pieces lines = first_lines(text);
  const auto objects = std::ranges::count_if(
      lines, [](std::string_view line) { return starts_object(line) && trimmed(line, " \t,").ends_with('}'); });
  return starts_object(text) || 2 * objects > std::ssize(lines);
}

bool is_one_word(std::string_view field) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789_";
  return lower_case(std::string(trimmed(field, "\""))).find_first_not_of(kLetters) == std::string::npos;
}

bool is_usual_column(std::string_view field) {
  constexpr std::array<std::string_view, 14> kUsual{"answer",      "chosen",   "completion", "content", "context",
                                                    "input",       "label",    "messages",   "output",  "prompt",
                                                    "instruction", "question", "response",   "text"};
  return std::ranges::find(kUsual, lower_case(std::string(trimmed(field, " \"")))) != kUsual.end();
}

/// A table has a header of the usual column names near its top, or any one-word names over rows of as many fields.
bool looks_like_table(std::string_view text, char separator) {
  constexpr size_t kMostColumns = 256, kLinesAboveHeader = 4, kFewestRows = 3;
  const auto fields_of = [&](std::string_view row) { return first_pieces(row, separator, '"', kMostColumns); };
  const Pieces rows = first_lines(text, '"');
  for (size_t row = 0; row < std::min(rows.size(), kLinesAboveHeader + 1); ++row) {
    const Pieces names = fields_of(rows[row]);
    const auto usual = std::ranges::count_if(names, is_usual_column);
    if (usual >= 2 && 2 * usual >= std::ssize(names)) return true;
    if (usual == 1 && names.size() >= 2 && std::ranges::all_of(names, is_one_word) &&
        (names.size() > 2 || !names.back().empty())) {
      return true;
    }
  }
  if (rows.size() < kFewestRows) return false;
  const Pieces names = fields_of(rows.front());
  return names.size() >= 2 && !names.back().empty() && std::ranges::all_of(names, is_one_word) &&
         std::ranges::all_of(rows, [&](std::string_view row) { return fields_of(row).size() == names.size(); });
}

/// Tokens have small or large bytes among them, which text has not. A few bytes prove nothing.
bool is_surely_text(std::string_view bytes) {
  constexpr size_t kFewestBytes = 32, kMostBytes = size_t{64} << 10;
  const std::string_view head = bytes.substr(0, character_start(bytes, kMostBytes));
  const auto is_control = [](unsigned char byte) { return byte < ' ' && byte != '\t' && byte != '\n' && byte != '\r'; };
  return head.size() >= kFewestBytes && std::ranges::none_of(head, is_control) &&
         find_invalid_utf8(head) == std::string_view::npos;
}

}  // namespace

bool holds_tokens(std::string_view bytes, const Path& path) {
  return TokenStream::has_header(bytes) || (lower_case(path.extension()) == ".bin" && !is_surely_text(bytes));
}

Format recognise_text(std::string_view text, const Path& path) {
  constexpr size_t kMostBytesToJudge = size_t{16} << 20;
  const std::string extension = lower_case(path.extension());
  const std::string_view head = trimmed(text.substr(0, kMostBytesToJudge));
  const Pieces lines = first_lines(head);
  const bool list_on_each_line = lines.size() > 1 && std::ranges::all_of(lines, starts_array_of_objects);
  require(!list_on_each_line && !(head.starts_with('[') && starts_array_of_objects(trimmed(head.substr(1)))),
          "{} has bare lists, and a chat is an object with its list under \"messages\". Convert it with "
          "jq -c '{{messages: {}}}'. {}",
          path.string(), list_on_each_line ? "." : ".[]", kOrAsText);
  require(!starts_array_of_objects(head),
          "{} is a JSON array, and JSON Lines has one whole object on each line. Convert it with jq -c '.[]'. {}",
          path.string(), kOrAsText);
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json" || looks_like_records(head)) {
    return Format::kJsonLines;
  }
  const bool table = extension == ".csv" || extension == ".tsv" || looks_like_table(head, ',') ||
                     looks_like_table(head, ';') || looks_like_table(head, '\t');
  require(!table,
          "{} is a table, and CSV and TSV are not read. Save it as JSON Lines with the keys \"prompt\" and "
          "\"completion\", or \"text\", as pandas does with to_json(path, orient='records', lines=True). {}",
          path.string(), kOrAsText);
  return Format::kText;
}

}  // namespace fsdp::data
