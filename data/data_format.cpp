#include "data/data_format.h"

#include <algorithm>

#include "data/containers/csv.h"
#include "data/containers/json_document.h"
#include "data/containers/npy.h"
#include "data/lower_case.h"
#include "data/tokenizer/unicode.h"

namespace fsdp::data {
namespace {

/// Python prints its dictionaries with single quotes. Those are records too, though broken ones.
bool starts_object(std::string_view text) {
  text = trim_cell(text);
  return text.starts_with('{') && trim_cell(text.substr(1)).find_first_of("\"'") == 0;
}

/// Returns true for an object, a list of objects, or a list of such lists.
bool starts_records(std::string_view text) {
  for (int lists = 0; lists < 2 && trim_cell(text).starts_with('['); ++lists) text = trim_cell(text).substr(1);
  return starts_object(text);
}

/// A title or a comment above the records does not make them prose.
bool has_mostly_objects(std::string_view text) {
  constexpr int kLinesToJudge = 20;
  int lines = 0, objects = 0;
  for (int i = 0; i < kLinesToJudge && !text.empty(); ++i) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    lines += trim_cell(line).empty() ? 0 : 1;
    objects += starts_object(line) && trim_cell(line, " \t,").ends_with('}') ? 1 : 0;
  }
  return 2 * objects > lines;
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

std::string_view name_of(Format format) {
  return std::ranges::find(kFormats, format, &std::pair<std::string_view, Format>::second)->first;
}

std::optional<Format> recognise_signature(std::string_view head) {
  using namespace std::string_view_literals;
  // An Arrow stream starts with a marker, the size of its schema, and the small offset of the schema's root.
  const bool is_stream = head.starts_with("\xFF\xFF\xFF\xFF") && head.size() >= 12 && head[4] % 4 == 0 &&
                         head[8] != 0 && head[8] % 4 == 0 && head.substr(9, 3) == "\0\0\0"sv;
  if (is_stream || head.starts_with("ARROW1\0\0"sv)) return Format::kArrow;
  if (head.starts_with("PAR1\x15")) return Format::kParquet;
  return head.starts_with(kNpyMagic) ? std::optional(Format::kNumpy) : std::nullopt;
}

bool holds_tokens(std::string_view head, const Path& path) {
  return TokenStream::has_header(head) || (lower_case(path.extension()) == ".bin" && !is_surely_text(head));
}

Format recognise_text(std::string_view head, const Path& path, const Columns& columns) {
  const std::string extension = lower_case(path.extension());
  const bool named_as_json = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
  if (starts_records(head) || (named_as_json && trim_cell(head).find_first_of("[{") == 0)) {
    return is_json_document(head) ? Format::kJson : Format::kJsonLines;
  }
  if (named_as_json || has_mostly_objects(head)) return Format::kJsonLines;
  if (extension == ".tsv") return Format::kTsv;
  return extension == ".csv" || looks_like_table(head, columns) ? Format::kCsv : Format::kText;
}

}  // namespace fsdp::data
