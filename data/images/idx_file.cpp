#include "data/images/idx_file.h"

#include <zlib.h>

#include "data/images/big_endian.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 40;
constexpr int64_t kMaxUnpackedBytes = int64_t{4} << 30;
constexpr int64_t kPieceBytes = int64_t{1} << 18;
constexpr int64_t kFieldBytes = 4;
constexpr std::string_view kRemedy = "Fetch it again";

/// Reads a file's contents, and unpacks them if they are gzipped.
class Reader {
 public:
  explicit Reader(const Path& path) : name_(path), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    require(file_ != nullptr, "cannot open {}", name_);
  }

  const std::string& name() const { return name_; }
  bool packed() const { return gzdirect(file_.get()) == 0; }
  void rewind() { gzrewind(file_.get()); }

  /// Fills `to` as far as the contents go, and returns how far that is.
  int64_t read(std::span<char> to) {
    const size_t count = gzfread(to.data(), 1, to.size(), file_.get());
    int error = Z_OK;
    gzerror(file_.get(), &error);
    require(error == Z_OK, "{} is damaged: its gzip stream {}. {}", name_,
            error == Z_BUF_ERROR ? "is cut short" : "cannot be unpacked", kRemedy);
    return static_cast<int64_t>(count);
  }

  std::string read_field() {
    std::string field(kFieldBytes, '\0');
    require(read(field) == kFieldBytes, "{} is damaged: it ends within its header. {}", name_, kRemedy);
    return field;
  }

  /// Returns how many bytes are left, or some number past `most`.
  int64_t count_rest(int64_t most) {
    std::vector<char> piece(kPieceBytes);
    int64_t count = 0;
    for (int64_t got = kPieceBytes; got == kPieceBytes && count <= most; count += got) got = read(piece);
    return count;
  }

 private:
  std::string name_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

struct Header {
  int64_t bytes() const { return kFieldBytes * (1 + std::ssize(shape)); }

  std::vector<int64_t> shape;
  int64_t numel = 1;
};

Header read_header(Reader& reader) {
  constexpr char kUnsignedBytes = 8;
  const std::string magic = reader.read_field();
  const int dims = static_cast<uint8_t>(magic[3]);
  require(magic[0] == 0 && magic[1] == 0 && dims >= 1 && dims <= 4, "{} is not an IDX file: it starts with {}. {}",
          reader.name(), quote(magic), kRemedy);
  require(magic[2] == kUnsignedBytes, "{} holds values of IDX type {:#04x}. Convert them to unsigned bytes, type 0x08",
          reader.name(), static_cast<uint8_t>(magic[2]));
  Header header;
  for (int dim = 0; dim < dims; ++dim) {
    const int64_t size = header.shape.emplace_back(big_endian(reader.read_field()));
    require(size > 0, "{} is empty: its header has a size of 0. {}", reader.name(), kRemedy);
    require(size <= kMaxBytes / header.numel, "{} is damaged: its header promises more than the limit of {}. {}",
            reader.name(), format_bytes(kMaxBytes), kRemedy);
    header.numel *= size;
  }
  return header;
}

}  // namespace

IdxFile IdxFile::open(const Path& path) {
  const File file(path, File::Mode::kRead);
  Reader reader(path);
  const Header header = read_header(reader);
  const bool packed = reader.packed();
  require(!packed || header.numel <= kMaxUnpackedBytes,
          "{} promises {}, past the limit of {} for a gzipped file. Unpack it with gunzip", reader.name(),
          format_bytes(header.numel), format_bytes(kMaxUnpackedBytes));
  const int64_t held = packed ? reader.count_rest(header.numel) : file.size() - header.bytes();
  require(held == header.numel, "{} is damaged: its header promises {} bytes of data, and it has {}. {}", reader.name(),
          header.numel, held < header.numel ? fmt::format("only {}", held) : "more", kRemedy);
  if (!packed) return {header.shape, SharedBytes::open(path).slice(header.bytes())};

  std::vector<char> contents(header.bytes() + header.numel);
  reader.rewind();
  require(reader.read(contents) == std::ssize(contents), "{} changed while it was read", reader.name());
  return {header.shape, SharedBytes::adopt(std::move(contents)).slice(header.bytes())};
}

}  // namespace fsdp::data
