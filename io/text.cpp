#include "io/text.h"

#include <unicode/ucnv.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <array>
#include <vector>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

using namespace std::string_view_literals;
using Writer = std::function<void(std::string_view)>;

constexpr size_t kPieceBytes = size_t{64} << 10;

struct Signature {
  std::string_view start;
  std::string_view meaning;
  std::string_view end;
};

constexpr std::string_view kArrowTable =
    "an Arrow table. Save it as JSON Lines, as the datasets library does with Dataset.from_file(path).to_json(out)";

constexpr std::array<Signature, 12> kPackedFiles{
    {{"\x1F\x8B\x08"sv, "compressed with gzip. Unpack it first"},
     {"\x28\xB5\x2F\xFD"sv, "compressed with zstd. Unpack it first"},
     {"\xFD\x37zXZ"sv, "compressed with xz. Unpack it first"},
     {"\x04\x22\x4D\x18"sv, "compressed with lz4. Unpack it first"},
     {"BZh91AY&SY"sv, "compressed with bzip2. Unpack it first"},
     {"PK\x03\x04"sv, "a zip archive, as office documents and the files of torch.save are. Extract its text or tokens"},
     {"%PDF-"sv, "a PDF document. Extract its text"},
     {"PAR1"sv,
      "a Parquet table. Save it as JSON Lines, as pandas does with "
      "read_parquet(path).to_json(out, orient='records', lines=True)",
      "PAR1"sv},
     {"ARROW1\0\0"sv, kArrowTable},
     {"\xFF\xFF\xFF\xFF"sv, kArrowTable, "\xFF\xFF\xFF\xFF\0\0\0\0"sv},
     {"\x93NUMPY"sv, "in NumPy's own format. Write the bare tokens with numpy.load(path).tofile('tokens.bin')"},
     {"version https://git-lfs"sv, "a Git LFS pointer. Run git lfs pull"}}};

void convert_to_utf8(std::string_view bytes, const TextForm& form, const Path& path, const Writer& write) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer converter(ucnv_open(std::string(form.encoding).c_str(), &status));
  ucnv_setToUCallBack(converter.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  for (size_t at = form.mark_bytes; at < bytes.size(); at += kPieceBytes) {
    std::vector<char16_t> units(2 * kPieceBytes);
    const std::string_view piece = bytes.substr(at, kPieceBytes);
    const char* in = piece.data();
    char16_t* out = units.data();
    ucnv_toUnicode(converter.getAlias(), &out, out + units.size(), &in, in + piece.size(), nullptr,
                   static_cast<UBool>(at + kPieceBytes >= bytes.size()), &status);
    require(status <= U_ZERO_ERROR, "{} starts as {} but is damaged near byte {}. Save it again, as UTF-8",
            path.string(), form.encoding, in - bytes.data());
    std::string text;
    write(icu::UnicodeString(units.data(), static_cast<int32_t>(out - units.data())).toUTF8String(text));
  }
}

}  // namespace

void refuse_packed_file(std::string_view bytes, const Path& path) {
  for (const auto& [start, meaning, end] : kPackedFiles) {
    require(!bytes.starts_with(start) || !bytes.ends_with(end), "{} is {}", path.string(), meaning);
  }
}

TextForm detect_text_form(std::string_view bytes, const Path& path) {
  refuse_packed_file(bytes, path);
  const std::string_view head = bytes.substr(0, kPieceBytes);
  int32_t mark_bytes = 0;
  UErrorCode status = U_ZERO_ERROR;
  const char* marked =
      ucnv_detectUnicodeSignature(head.data(), static_cast<int32_t>(head.size()), &mark_bytes, &status);
  const TextForm form{.encoding = marked != nullptr ? marked : "UTF-8",
                      .mark_bytes = static_cast<size_t>(mark_bytes),
                      .carriage_returns = bytes.find('\r') != std::string_view::npos};
  const size_t zero = head.find('\0');
  require(form.encoding != "UTF-8" || zero == std::string_view::npos,
          "{} is not text: byte {} is zero, so it is binary, or UTF-16 without a byte-order mark. Save text as UTF-8",
          path.string(), zero);
  return form;
}

void decode_text(std::string_view bytes, const Path& path, const Writer& write) {
  const TextForm form = detect_text_form(bytes, path);
  std::string lines;
  bool after_return = false;
  const auto write_lines = [&](std::string_view piece) {
    lines.clear();
    for (const char character : piece) {
      if (character != '\n' || !after_return) lines += character == '\r' ? '\n' : character;
      after_return = character == '\r';
    }
    write(lines);
  };
  if (form.encoding != "UTF-8") return convert_to_utf8(bytes, form, path, write_lines);
  for (size_t at = form.mark_bytes; at < bytes.size(); at += kPieceBytes) write_lines(bytes.substr(at, kPieceBytes));
}

std::string read_text(const Path& path, int64_t max_bytes) {
  const File file(path, File::Mode::kRead);
  require(file.size() <= max_bytes,
          "{} has {}, and the limit for this kind of file is {}. Check that it is the right one", path.string(),
          format_bytes(file.size()), format_bytes(max_bytes));
  std::string text;
  decode_text(file.map().text(), path, [&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace fsdp
