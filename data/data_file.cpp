#include "data/data_file.h"

#include <algorithm>

#include "data/containers/arrow_module.h"
#include "data/containers/compression.h"
#include "data/containers/csv.h"
#include "data/containers/json_document.h"
#include "data/containers/npy.h"
#include "data/data_format.h"
#include "data/lower_case.h"
#include "fsdp/core/format.h"
#include "io/text.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr size_t kHeadBytes = size_t{256} << 10;

/// Returns the size of a token in a file without a header.
std::optional<int> bare_token_width(std::optional<Format> format) {
  if (format == Format::kUInt16) return 2;
  if (format == Format::kUInt32) return 4;
  return format == Format::kInt64 ? std::optional(8) : std::nullopt;
}

/// No real data grows a thousandfold, and a file that does could fill the disk.
Writer with_growth_limit(const Writer& write, const DataFile& file) {
  constexpr size_t kAlwaysAllowedBytes = size_t{4} << 30, kMostGrowth = 1000;
  const size_t limit = std::max(kAlwaysAllowedBytes, kMostGrowth * file.stored().size());
  return [&write, &file, limit, written = size_t{0}](std::string_view piece) mutable {
    written += piece.size();
    if (written > limit) {
      fail("{} unpacks to more than {}, which is the limit for a file of its size. Store it without compression",
           file.name(), format_bytes(static_cast<int64_t>(limit)));
    }
    write(piece);
  };
}

}  // namespace

SharedBytes DataFile::keep_in_memory(const Producer& produce) {
  std::string bytes;
  produce([&](std::string_view piece) { bytes += piece; });
  return SharedBytes::adopt(std::move(bytes));
}

DataFile::DataFile(SharedBytes stored, std::string name, std::optional<Format> format, const Columns& columns)
    : stored_(std::move(stored)),
      name_(std::move(name)),
      given_(format),
      compression_(find_compression(stored_.text())) {
  const SharedBytes start =
      compression_ ? keep_in_memory([&](const Writer& write) { unpack(stored_.text(), name_, write, kHeadBytes); })
                   : stored_;
  recognise(start.text().substr(0, kHeadBytes), columns);
}

void DataFile::recognise(std::string_view head, const Columns& columns) {
  require(!head.empty(), "{} is empty. Give a file with data in it", name_);
  require(!find_compression(head), "{} is compressed twice. Unpack it once", name_);
  refuse_packed_file(head, name_);
  const Path path = without_compression_suffix(name_);
  if (const std::optional<Format> signature = recognise_signature(head)) {
    format_ = *signature;
    require(given_.value_or(format_) == format_, "{} is in the format {}, and not {}. Leave out --format", name_,
            name_of(format_), name_of(given_.value_or(format_)));
    return;
  }
  format_ = given_.value_or(holds_tokens(head, path) ? Format::kUInt16 : Format::kText);
  if (!is_tokens() && !is_columnar()) recognise_as_text(head, path, columns);
}

void DataFile::recognise_as_text(std::string_view head, const Path& path, const Columns& columns) {
  const std::string extension = lower_case(path.extension());
  TextForm form;
  try {
    form = detect_text_form(head, name_);
  } catch (const Error& error) {
    require(extension != ".parquet" && extension != ".arrow" && extension != ".feather" && extension != ".npy",
            "{} does not start as a {} file does. Write or fetch it again, or if it holds bare tokens, give their "
            "type, such as --format uint16",
            name_, extension);
    fail("{}. If it holds tokens, end its name in .bin", error.what());
  }
  if (!form.plain()) {
    encoding_ = fmt::format(" in {}{}", form.encoding, form.carriage_returns ? " with carriage returns" : "");
  }
  const SharedBytes text =
      keep_in_memory([&](const Writer& write) { decode_text(head, name_, write, /*whole=*/head.size() < kHeadBytes); });
  require(text.size() > 0, "{} is empty. Give a file with data in it", name_);
  if (!given_) format_ = recognise_text(text.text(), path, columns);
  if (is_table()) {
    table_ = TableLayout::find(text.text(), format_ == Format::kTsv ? '\t' : ',', given_ == Format::kTsv, columns);
    format_ = table_.separator == '\t' ? Format::kTsv : Format::kCsv;
  }
}

bool DataFile::is_tokens() const { return format_ == Format::kNumpy || bare_token_width(format_); }

std::string DataFile::describe() const {
  std::string words;
  switch (format_) {
    case Format::kText: words = "plain text"; break;
    case Format::kJsonLines: words = "JSON Lines"; break;
    case Format::kJson: words = "JSON"; break;
    case Format::kCsv: words = "CSV"; break;
    case Format::kTsv: words = "TSV"; break;
    case Format::kParquet: words = "Parquet"; break;
    case Format::kArrow: words = "Arrow"; break;
    case Format::kNumpy: words = "a NumPy array"; break;
    case Format::kUInt16:
    case Format::kUInt32:
    case Format::kInt64: words = "a token file"; break;
  }
  words += encoding_;
  if (table_.separator == ';') words += ", separated by semicolons";
  if (table_.separator == '|') words += ", separated by bars";
  if (table_.header_row > 1) words += fmt::format(", with its header in row {}", table_.header_row);
  return compression_ ? fmt::format("{}, from {}", words, *compression_) : words;
}

uint64_t DataFile::key() const {
  const std::string reading =
      fmt::format("{} {} {} {}", name_of(format_), table_.separator, table_.header_row, table_.padded);
  return derive_key(derive_key(0, reading), stored_.text());
}

std::optional<SharedBytes> DataFile::contents_in_place() const {
  if (compression_) return {};
  if (is_tokens()) return stored_;
  if (!is_lines()) return {};
  const TextForm form = detect_text_form(stored_.text(), name_);
  return form.plain() ? std::optional(stored_.slice(form.mark_bytes)) : std::nullopt;
}

void DataFile::convert(const Scratch& scratch, const Writer& write) const {
  const Producer unpacked = [&](const Writer& to) { unpack(stored_.text(), name_, with_growth_limit(to, *this)); };
  if (is_tokens()) return compression_ ? unpacked(write) : write(stored_.text());
  const SharedBytes bytes = compression_ ? scratch(unpacked) : stored_;
  if (is_columnar()) return arrow_to_json_lines(bytes.text(), format_, name_, with_growth_limit(write, *this));

  const Producer decoded = [&](const Writer& to) { decode_text(bytes.text(), name_, to); };
  if (is_lines()) return decoded(write);
  const TextForm form = detect_text_form(bytes.text(), name_);
  const SharedBytes text = form.plain() ? bytes.slice(form.mark_bytes) : scratch(decoded);
  is_table() ? table_to_json_lines(text.text(), table_, name_, write) : json_to_json_lines(text.text(), name_, write);
}

TextFile DataFile::as_text(SharedBytes contents) const {
  return {name_, std::move(contents), is_lines() ? "line" : format_ == Format::kJson ? "record" : "row"};
}

TokenStream DataFile::as_tokens(const SharedBytes& contents) const {
  if (format_ == Format::kNumpy) return parse_npy(contents, name_);
  return TokenStream::parse(contents, name_, bare_token_width(given_));
}

}  // namespace fsdp::data
