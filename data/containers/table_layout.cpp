#include "data/containers/table_layout.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "data/containers/csv.h"
#include "data/lower_case.h"

namespace fsdp::data {
namespace {

constexpr std::string_view kSeparators = ",;\t|";
constexpr size_t kRowsToJudge = 24;

/// Excel reads a first line such as "sep=;" as the separator.
std::optional<char> declared_separator(std::string_view head) {
  if (head.starts_with('"')) head.remove_prefix(1);
  if (head.size() < 5 || lower_case(std::string(head.substr(0, 4))) != "sep=") return {};
  return kSeparators.find(head[4]) != kSeparators.npos ? std::optional(head[4]) : std::nullopt;
}

bool is_column_name(std::string_view cell, const Columns& columns) {
  constexpr auto kUsual = std::to_array<std::string_view>(
      {"answer",        "chat",     "chosen",   "completion", "content",   "context",     "conversation",
       "conversations", "dialog",   "dialogue", "input",      "input_ids", "instruction", "label",
       "labels",        "messages", "output",   "prompt",     "question",  "response",    "text"});
  const std::string name = lower_case(std::string(trim_cell(cell, " \t\"")));
  return std::ranges::count(kUsual, name) > 0 ||
         std::ranges::any_of(columns, [&](const auto& column) { return lower_case(column.second) == name; });
}

int64_t count_column_names(const TableRow& row, const Columns& columns) {
  return std::ranges::count_if(row.cells, [&](const std::string& cell) { return is_column_name(cell, columns); });
}

bool has_one_word_cells(const TableRow& row) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789_";
  return row.cells.size() >= 2 && std::ranges::all_of(row.cells, [&](const std::string& cell) {
           return lower_case(cell).find_first_not_of(kLetters) == std::string::npos;
         });
}

/// A cell that needs quotes proves nothing, since its quote may follow the separator at once.
bool is_padded(const TableRow& row, char separator) {
  const std::string need_quotes{separator, '"', '\n'};
  return std::all_of(row.cells.begin() + 1, row.cells.end(), [&](const std::string& cell) {
    return cell.empty() || cell.starts_with(' ') || cell.find_first_of(need_quotes) != std::string::npos;
  });
}

/// Returns true if the rows above `header` can be left out as titles and notes. Rows that are as wide as it may be
/// data, and need more evidence: an empty row above it, or two known names in it if there is only one such row.
bool has_only_titles_above(std::span<const TableRow> rows, size_t header, const Columns& columns) {
  const TableRow& names = rows[header];
  int64_t as_wide = 0;
  for (const TableRow& row : rows.first(header)) {
    if (row.filled() < names.filled()) continue;
    if (count_column_names(row, columns) > 0) return false;
    ++as_wide;
  }
  if (as_wide == 0) return true;
  const int64_t known = count_column_names(names, columns);
  return rows[header - 1].number + 1 < names.number ? known >= 1 : known >= 2 && as_wide == 1;
}

/// A table has a header of known names near its top, or any one-word names over rows of as many cells.
bool starts_as_table(std::span<const TableRow> rows, char separator, const Columns& columns) {
  constexpr size_t kRowsAboveHeader = 4, kFewestRows = 3;
  for (const TableRow& row : rows.first(std::min(rows.size(), kRowsAboveHeader + 1))) {
    if (separator == '|' && row.cells.front().empty() && row.cells.back().empty()) return false;  // This is Markdown.
    const int64_t known = count_column_names(row, columns);
    if (known >= 2 && 2 * known >= row.filled()) return true;
    if (known == 1 && has_one_word_cells(row) && (row.cells.size() > 2 || !row.cells.back().empty())) return true;
  }
  return rows.size() >= kFewestRows && has_one_word_cells(rows[0]) && !rows[0].cells.back().empty() &&
         std::ranges::all_of(rows, [&](const TableRow& row) { return row.cells.size() == rows[0].cells.size(); });
}

}  // namespace

TableLayout TableLayout::find(std::string_view head, char usual, bool fixed, const Columns& columns) {
  const std::optional<char> declared = declared_separator(head);
  usual = declared.value_or(usual);
  TableLayout best{.separator = usual};
  // A header is judged by its known names, then by the rows under it that are as wide, then by its separator.
  std::tuple<int64_t, int64_t, bool> best_score{-1, 0, false};
  for (const char separator : kSeparators) {
    if ((fixed || declared) && separator != usual) continue;
    std::vector<TableRow> rows = first_rows(head, separator, kRowsToJudge);
    if (declared && !rows.empty()) rows.erase(rows.begin());
    for (size_t header = 0; header < rows.size(); ++header) {
      const TableRow& names = rows[header];
      const std::span table = std::span(rows).subspan(header);
      const auto as_wide = [&](const TableRow& row) { return row.cells.size() == names.cells.size(); };
      const int64_t known = count_column_names(names, columns);
      const std::tuple score{known, names.filled() >= 2 || known > 0 ? std::ranges::count_if(table, as_wide) : 0,
                             separator == usual};
      if (score <= best_score || !has_only_titles_above(rows, header, columns)) continue;
      best_score = score;
      const bool padded = names.filled() >= 2 && std::ranges::all_of(table, [&](const TableRow& row) {
                            return !as_wide(row) || is_padded(row, separator);
                          });
      best = {separator, names.number, padded};
    }
  }
  return best;
}

bool looks_like_table(std::string_view head, const Columns& columns) {
  return declared_separator(head) || std::ranges::any_of(kSeparators, [&](char separator) {
           return starts_as_table(first_rows(head, separator, kRowsToJudge), separator, columns);
         });
}

}  // namespace fsdp::data
