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
  size_t offset = 0;
};

constexpr std::string_view kTarArchive = "a tar archive. Unpack it, and give the file or the folder that it holds";

constexpr std::array<Signature, 13> kPackedFiles{
    {{"\x1F\x8B\x08"sv, "compressed with gzip. Unpack it first"},
     {"\x28\xB5\x2F\xFD"sv, "compressed with zstd. Unpack it first"},
     {"\xFD\x37zXZ"sv, "compressed with xz. Unpack it first"},
     {"\x04\x22\x4D\x18"sv, "compressed with lz4. Unpack it first"},
     {"BZh91AY&SY"sv, "compressed with bzip2. Unpack it first"},
     {"PK\x03\x04"sv,
      "a zip archive, as .xlsx, .npz and the files of torch.save are too. Unpack it, or save a spreadsheet as CSV and "
      "tokens with numpy.save"},
     {"7z\xBC\xAF\x27\x1C"sv, "a 7z archive. Unpack it first"},
     {"ustar\0"sv, kTarArchive, 257},
     {"ustar  \0"sv, kTarArchive, 257},
     {"\xD0\xCF\x11\xE0\xA1\xB1"sv, "a Microsoft Office document. Save it as CSV or as text"},
     {"SQLite format 3\0"sv, "an SQLite database. Export its table as CSV"},
     {"%PDF-"sv, "a PDF document. Extract its text"},
     {"version https://git-lfs"sv, "a Git LFS pointer. Run git lfs pull"}}};

void convert_to_utf8(std::string_view bytes, const TextForm& form, const Path& path, const Writer& write, bool whole) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer converter(ucnv_open(std::string(form.encoding).c_str(), &status));
  ucnv_setToUCallBack(converter.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  for (size_t at = form.mark_bytes; at < bytes.size(); at += kPieceBytes) {
    std::vector<char16_t> units(2 * kPieceBytes);
    const std::string_view piece = bytes.substr(at, kPieceBytes);
    const char* in = piece.data();
    char16_t* out = units.data();
    ucnv_toUnicode(converter.getAlias(), &out, out + units.size(), &in, in + piece.size(), nullptr,
                   static_cast<UBool>(whole && at + kPieceBytes >= bytes.size()), &status);
    require(status <= U_ZERO_ERROR, "{} starts as {} but is damaged near byte {}. Save it again, as UTF-8",
            path.string(), form.encoding, in - bytes.data());
    std::string text;
    write(icu::UnicodeString(units.data(), static_cast<int32_t>(out - units.data())).toUTF8String(text));
  }
}

}  // namespace

void refuse_packed_file(std::string_view bytes, const Path& path) {
  for (const auto& [start, meaning, offset] : kPackedFiles) {
    require(!bytes.substr(std::min(offset, bytes.size())).starts_with(start), "{} is {}", path.string(), meaning);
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

void decode_text(std::string_view bytes, const Path& path, const Writer& write, bool whole) {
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
  if (form.encoding != "UTF-8") return convert_to_utf8(bytes, form, path, write_lines, whole);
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
