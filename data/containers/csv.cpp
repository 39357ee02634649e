#include "data/containers/csv.h"

#include <csv.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <exception>
#include <map>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr size_t kMaxColumns = 16'384, kMaxColumnNameBytes = 256;

enum class Quoting : uint8_t {
  kStrict,   // As RFC 4180 has it.
  kLenient,  // As spreadsheets read it: a quote within a cell that does not start with one is text.
  kAny,      // No quote is an error.
  kNone,     // Every quote is text.
};

/// Passes each row of a text to a function, through libcsv.
class RowParser {
 public:
  /// It returns false to stop.
  using Visit = std::function<bool(const TableRow&)>;

  RowParser(const TableLayout& layout, Quoting quoting, Visit visit) : quoting_(quoting), visit_(std::move(visit)) {
    csv_init(&parser_, options());
    csv_set_delim(&parser_, layout.separator);
    csv_set_blk_size(&parser_, kBlockBytes);
    if (quoting == Quoting::kNone) csv_set_quote(&parser_, '\r');  // Decoded text has none.
    csv_set_space_func(&parser_, layout.padded ? is_space : is_nothing);
  }
  RowParser(const RowParser&) = delete;
  RowParser& operator=(const RowParser&) = delete;
  ~RowParser() { csv_free(&parser_); }

  /// Returns what is wrong with row(), or nothing if all rows were read.
  std::optional<std::string> parse(std::string_view text) {
    while (!text.empty() && !stopped_) {
      const size_t offered = std::min(text.size(), kBlockBytes);
      const size_t taken = feed(text.substr(0, offered));
      text.remove_prefix(taken);
      if (stopped_) break;
      if (row_bytes_ + parser_.entry_pos > kMaxRecordBytes || row_.cells.size() > kMaxColumns) {
        return fmt::format("it is past the limit of {} or {} cells. Look for a quote that is not closed",
                           format_bytes(kMaxRecordBytes), kMaxColumns);
      }
      if (taken == offered) continue;
      if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted != 0 || quoting_ != Quoting::kLenient) {
        return "a quoted cell goes on after its closing quote. Put quotes around the whole cell, and double those in "
               "it";
      }
      csv_set_opts(&parser_, CSV_REPALL_NL);
      text.remove_prefix(feed(text.substr(0, 1)));
      csv_set_opts(&parser_, options());
    }
    if (!stopped_ && csv_fini(&parser_, end_cell, end_row, this) != 0) {
      return "a quote opens a cell and is never closed. Close it, or if the file is cut short, fetch it again";
    }
    if (failure_) std::rethrow_exception(failure_);
    return {};
  }

  int64_t row() const { return row_.number; }

 private:
  static constexpr size_t kBlockBytes = size_t{16} << 10;

  static int is_space(unsigned char character) { return character == ' ' ? 1 : 0; }
  static int is_nothing(unsigned char /*character*/) { return 0; }

  static void end_cell(void* bytes, size_t size, void* self) {
    auto& parser = *static_cast<RowParser*>(self);
    parser.guarded([&] { parser.row_.cells.emplace_back(std::string_view(static_cast<const char*>(bytes), size)); });
    parser.row_bytes_ += size;
  }

  static void end_row(int /*character*/, void* self) {
    auto& parser = *static_cast<RowParser*>(self);
    parser.guarded([&] { parser.stopped_ = !parser.visit_(parser.row_); });
    parser.row_.cells.clear();
    parser.row_bytes_ = 0;
    ++parser.row_.number;
  }

  /// No exception may pass through libcsv, which is C.
  template <class Action>
  void guarded(const Action& action) {
    try {
      if (!stopped_) action();
    } catch (...) {
      failure_ = std::current_exception();
      stopped_ = true;
    }
  }

  unsigned char options() const {
    return CSV_REPALL_NL | (quoting_ == Quoting::kAny ? 0 : CSV_STRICT | CSV_STRICT_FINI);
  }
  size_t feed(std::string_view text) { return csv_parse(&parser_, text.data(), text.size(), end_cell, end_row, this); }

  csv_parser parser_{};
  Quoting quoting_;
  Visit visit_;
  TableRow row_;
  size_t row_bytes_ = 0;
  bool stopped_ = false;
  std::exception_ptr failure_;
};

/// Returns true if each line is a row as wide as the header, and no cell is quoted as a spreadsheet would do it.
bool fits_without_quoting(std::string_view text, const TableLayout& layout) {
  const auto is_escaped = [](std::string_view cell) {
    return cell.size() > 2 && cell.starts_with('"') && cell.ends_with('"') && cell.find("\"\"") != cell.npos;
  };
  size_t width = 0;
  bool fits = true;
  RowParser parser(layout, Quoting::kNone, [&](const TableRow& row) {
    if (row.number < layout.header_row || row.filled() == 0) return true;
    if (row.number == layout.header_row) {
      width = row.cells.size();
      return fits = std::ranges::none_of(row.cells, [](const std::string& name) { return name.starts_with('"'); });
    }
    return fits = row.cells.size() == width && std::ranges::none_of(row.cells, is_escaped);
  });
  return !parser.parse(text) && fits;
}

/// Spreadsheets quote the cells of a TSV file as they do in CSV, whereas scripts and databases quote nothing.
Quoting find_quoting(std::string_view text, const TableLayout& layout, const std::string& name) {
  const bool may_be_unquoted = layout.separator == '\t' || layout.separator == '|';
  if (!may_be_unquoted || text.find('"') == text.npos || !fits_without_quoting(text, layout)) return Quoting::kLenient;
  std::optional<int64_t> joins_lines;
  RowParser parser(layout, Quoting::kStrict, [&](const TableRow& row) {
    const auto spans = [&](const std::string& cell) {
      return cell.find('\n') != cell.npos && cell.find(layout.separator) != cell.npos;
    };
    if (!joins_lines && std::ranges::any_of(row.cells, spans)) joins_lines = row.number;
    return true;
  });
  if (parser.parse(text)) return Quoting::kNone;
  require(!joins_lines,
          "{}, row {}: a cell starts with a quote that a later line closes, so those lines may be one row or several. "
          "Save the table with commas, or as JSON Lines",
          name, joins_lines.value_or(0));
  return Quoting::kLenient;
}

/// Turns the rows under a header into lines of JSON. Its errors leave it to the caller to name the row.
class TableHeader {
 public:
  explicit TableHeader(const TableRow& row) : cells_(row.cells) {
    std::map<std::string_view, size_t> seen;
    for (size_t column = 0; column < cells_.size(); ++column) {
      const std::string_view name = trim_cell(cells_[column], " \t\n\"");
      if (name.empty()) continue;
      require(name.size() <= kMaxColumnNameBytes,
              "it is taken for the header, but has a cell of more than {} bytes. Put a row of column names at the top",
              kMaxColumnNameBytes);
      const auto [earlier, is_new] = seen.emplace(name, column);
      require(is_new, "columns {} and {} are both named {}. Rename or remove one", earlier->second + 1, column + 1,
              quote(name));
      keys_.emplace(column, to_json(name) + ':');
    }
    require(!keys_.empty(), "it is taken for the header, but is empty. Put a row of column names at the top");
  }

  /// Files that were joined with cat repeat their header.
  bool is_repeated_by(const TableRow& row) const {
    return keys_.size() >= 2 && row.cells.size() == cells_.size() &&
           std::equal(cells_.begin() + 1, cells_.end(), row.cells.begin() + 1) &&
           (row.cells[0] == cells_[0] || row.cells[0] == "\xEF\xBB\xBF" + cells_[0]);
  }

  /// Columns without a name before the first named one, such as pandas' index, are left out.
  std::string to_object(const TableRow& row) const {
    const size_t needed = keys_.rbegin()->first + 1;
    require(row.cells.size() >= needed,
            "it has {}, and the header names {}. Put quotes around a cell that has a line break, give empty cells "
            "their separators, and remove notes",
            counted(std::ssize(row.cells), "cell"), needed);
    std::string object;
    for (size_t column = keys_.begin()->first; column < row.cells.size(); ++column) {
      if (const auto key = keys_.find(column); key != keys_.end()) {
        object.append(object.empty() ? "{" : ",").append(key->second).append(to_json(row.cells[column]));
      } else {
        require(trim_cell(row.cells[column]).empty(),
                "column {} holds {}, but has no name in the header. Put quotes around a cell that has the separator "
                "in it, or name the column",
                column + 1, quote(row.cells[column]));
      }
    }
    return object += '}';
  }

 private:
  static std::string to_json(std::string_view cell) {
    require(find_invalid_utf8(cell) == cell.npos,
            "it is not valid UTF-8. Save the table as that, which Excel calls \"CSV UTF-8\"");
    return Json(cell).dump();
  }

  std::vector<std::string> cells_;
  std::map<size_t, std::string> keys_;  // Each named column has its key, in JSON and with the colon.
};

}  // namespace

int64_t TableRow::filled() const {
  return std::ranges::count_if(cells, [](const std::string& cell) { return !trim_cell(cell).empty(); });
}

std::string_view trim_cell(std::string_view cell, std::string_view edges) {
  cell.remove_prefix(std::min(cell.find_first_not_of(edges), cell.size()));
  return cell.substr(0, cell.find_last_not_of(edges) + 1);
}

std::vector<TableRow> first_rows(std::string_view head, char separator, size_t most) {
  std::vector<TableRow> rows;
  RowParser({.separator = separator}, Quoting::kAny, [&](const TableRow& row) {
    if (row.filled() > 0) rows.push_back(row);
    return rows.size() < most;
  }).parse(head);
  return rows;
}

void table_to_json_lines(std::string_view text, const TableLayout& layout, const std::string& name,
                         const Writer& write) {
  std::optional<TableHeader> header;
  RowParser parser(layout, find_quoting(text, layout, name), [&](const TableRow& row) {
    std::string line;
    try {
      if (header && row.filled() > 0 && !header->is_repeated_by(row)) line = header->to_object(row);
      if (row.number == layout.header_row) header.emplace(row);
    } catch (const Error& error) {
      fail("{}, row {}: {}", name, row.number, error.what());
    }
    write(line += '\n');
    return true;
  });
  if (const auto fault = parser.parse(text)) fail("{}, row {}: {}", name, parser.row(), *fault);
}

}  // namespace fsdp::data
