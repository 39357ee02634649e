#include "data/containers/compression.h"

#define ZLIB_CONST
#include <archive.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>

#include "data/lower_case.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr size_t kUnpackBlockBytes = size_t{64} << 10;

/// The contents of a compressed stream. read() returns how much of `to` it filled, and 0 only at the end.
class Unpacker {
 public:
  Unpacker(std::string_view bytes, std::string name) : bytes_(bytes), name_(std::move(name)) {}
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;
  virtual ~Unpacker() = default;

  virtual size_t read(std::span<char> to) = 0;

 protected:
  std::string_view bytes() const { return bytes_; }
  [[noreturn]] void fail_as_damaged(const char* reason) const {
    fail("{} is cut short or damaged: its {} stream cannot be unpacked ({}). Write or fetch it again", name_,
         find_compression(bytes_).value(), reason != nullptr ? reason : "it ends early");
  }

 private:
  std::string_view bytes_;
  std::string name_;
};

/// libarchive does not verify gzip's checksums, so zlib reads gzip. A file may be several streams end to end.
class GzipUnpacker final : public Unpacker {
 public:
  GzipUnpacker(std::string_view stored, std::string name) : Unpacker(stored, std::move(name)), rest_(stored) {
    constexpr int kGzipHeader = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipHeader) != Z_OK) throw std::bad_alloc();
  }
  ~GzipUnpacker() override { inflateEnd(&stream_); }

  size_t read(std::span<char> to) override {
    stream_.next_out = reinterpret_cast<Bytef*>(to.data());
    stream_.avail_out = to.size();
    while (stream_.avail_out > 0 && !ended_) {
      const size_t offered = std::min(rest_.size(), kUnpackBlockBytes);
      stream_.next_in = reinterpret_cast<const Bytef*>(rest_.data());
      stream_.avail_in = offered;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END) fail_as_damaged(stream_.msg);
      rest_.remove_prefix(offered - stream_.avail_in);
      if (status == Z_STREAM_END) {
        ended_ = rest_.empty();
        inflateReset(&stream_);
      }
    }
    return to.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
  std::string_view rest_;
  bool ended_ = false;
};

class ArchiveUnpacker final : public Unpacker {
 public:
  ArchiveUnpacker(std::string_view stored, std::string name) : Unpacker(stored, std::move(name)) {
    if (reader_ == nullptr) throw std::bad_alloc();
    for (const auto support :
         {archive_read_support_filter_zstd, archive_read_support_filter_xz, archive_read_support_filter_bzip2,
          archive_read_support_format_raw, archive_read_support_format_empty}) {
      check(support(reader_.get()) == ARCHIVE_OK);
    }
    check(archive_read_open_memory2(reader_.get(), stored.data(), stored.size(), kUnpackBlockBytes) == ARCHIVE_OK);
    if (archive_filter_code(reader_.get(), 0) == ARCHIVE_FILTER_NONE) fail_as_damaged("its header is not valid");
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(reader_.get(), &entry);
    empty_ = status == ARCHIVE_EOF;
    check(empty_ || status == ARCHIVE_OK);
  }

  size_t read(std::span<char> to) override {
    const la_ssize_t count = empty_ ? 0 : archive_read_data(reader_.get(), to.data(), to.size());
    check(count >= 0);
    if (count == 0 && archive_filter_bytes(reader_.get(), -1) != std::ssize(bytes())) {
      fail_as_damaged("other bytes follow its end");
    }
    return count;
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) fail_as_damaged(archive_error_string(reader_.get()));
  }

  std::unique_ptr<archive, decltype(&archive_read_free)> reader_{archive_read_new(), archive_read_free};
  bool empty_ = false;
};

}  // namespace

std::optional<std::string_view> find_compression(std::string_view bytes) {
  using namespace std::string_view_literals;
  if (bytes.starts_with("\x1F\x8B\x08")) return "gzip";
  // pzstd starts with a skippable frame.
  if (bytes.starts_with("\x28\xB5\x2F\xFD") || bytes.starts_with("\x50\x2A\x4D\x18\x04\0\0\0"sv)) return "zstd";
  if (bytes.starts_with("\xFD\x37zXZ")) return "xz";
  if (bytes.starts_with("BZh") && bytes.size() > 4 && bytes.substr(4).starts_with("1AY&SY")) return "bzip2";
  return {};
}

Path without_compression_suffix(const Path& path) {
  constexpr std::array<std::string_view, 6> kSuffixes{".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"};
  return std::ranges::count(kSuffixes, lower_case(path.extension())) > 0 ? Path(path).replace_extension() : path;
}

void unpack(std::string_view bytes, const std::string& name, const Writer& write, size_t most_bytes) {
  std::unique_ptr<Unpacker> unpacker;
  if (find_compression(bytes) == "gzip") {
    unpacker = std::make_unique<GzipUnpacker>(bytes, name);
  } else {
    unpacker = std::make_unique<ArchiveUnpacker>(bytes, name);
  }
  std::string block(kUnpackBlockBytes, '\0');
  for (size_t done = 0; done < most_bytes;) {
    const size_t count = unpacker->read(block);
    if (count == 0) return;
    write(std::string_view(block).substr(0, count));
    done += count;
  }
}

}  // namespace fsdp::data
