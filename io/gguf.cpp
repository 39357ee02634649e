#include "io/gguf.h"

#include <bit>
#include <functional>
#include <numeric>

#include "runtime/check.h"

namespace fsdp::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kVersion = 3;
constexpr uint32_t kArrayTag = 9;

/// The data, and each tensor in it, start at a multiple of the format's default alignment.
int64_t aligned(int64_t bytes) { return (bytes + 31) / 32 * 32; }

template <class T>
constexpr uint32_t tag_of() {
  if constexpr (std::is_same_v<T, uint32_t>) return 4;
  if constexpr (std::is_same_v<T, int32_t>) return 5;
  if constexpr (std::is_same_v<T, float>) return 6;
  if constexpr (std::is_same_v<T, bool>) return 7;
  return std::is_same_v<T, std::string> ? 8 : kArrayTag;
}

template <class T>
void put(std::string& out, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    put<uint64_t>(out, value.size());
    out += value;
  } else {
    put(out, tag_of<typename T::value_type>());
    put<uint64_t>(out, value.size());
    for (const auto& element : value) put(out, element);
  }
}

/// Another export may be writing the file, and must not find it emptied.
File claim(const Path& path) {
  require(!present(path) || File(path, File::Mode::kUpdate).try_lock(),
          "another export is writing {}. Wait for it, or give another name", path.string());
  File file(path, File::Mode::kCreate);
  require(file.try_lock(), "another export is writing {}. Wait for it, or give another name", path.string());
  return file;
}

}  // namespace

int64_t TensorHeader::bytes() const {
  const int64_t numel = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return type == Type::kQ8 ? numel / kQ8BlockElements * kQ8BlockBytes : numel * (type == Type::kFloat32 ? 4 : 2);
}

Writer::PartialFile::PartialFile(const Path& path) : file(claim(path.string() + ".partial")) {}

Writer::PartialFile::~PartialFile() {
  std::error_code ignored;
  std::filesystem::remove(file.path(), ignored);
}

void Writer::require_free(const Path& path) {
  require(!present(path), "{} exists, and an export replaces nothing. Give a new name, or remove it", path.string());
}

Writer::Writer(Path path, const Metadata& metadata, std::vector<TensorHeader> tensors)
    : path_(std::move(path)), tensors_(std::move(tensors)), partial_(path_) {
  std::string header = "GGUF";
  put(header, kVersion);
  put<uint64_t>(header, tensors_.size());
  put<uint64_t>(header, metadata.size());
  for (const auto& [key, value] : metadata) {
    put(header, key);
    std::visit(
        [&]<class T>(const T& held) {
          put(header, tag_of<T>());
          put(header, held);
        },
        value);
  }
  int64_t data_bytes = 0;
  for (const TensorHeader& tensor : tensors_) {
    put(header, tensor.name);
    put(header, static_cast<uint32_t>(tensor.shape.size()));
    for (size_t dim = tensor.shape.size(); dim > 0; --dim) put(header, tensor.shape[dim - 1]);
    put(header, static_cast<uint32_t>(tensor.type));
    put(header, data_bytes);
    data_bytes += aligned(tensor.bytes());
  }
  start_bytes_ = aligned(std::ssize(header));
  partial_.file.reserve(start_bytes_ + data_bytes);  // This also writes the padding.
  partial_.file.write(0, std::as_bytes(std::span(header)));
}

void Writer::append(std::span<const std::byte> bytes) {
  require(current_ < tensors_.size() && done_bytes_ + std::ssize(bytes) <= tensors_[current_].bytes(),
          "cannot write {}: {} bytes are more than the next tensor has left", path_.string(), bytes.size());
  partial_.file.write(start_bytes_ + done_bytes_, bytes);
  done_bytes_ += std::ssize(bytes);
  if (done_bytes_ < tensors_[current_].bytes()) return;
  start_bytes_ += aligned(done_bytes_);
  done_bytes_ = 0;
  ++current_;
}

void Writer::commit() {
  if (current_ < tensors_.size()) fail("cannot finish {}: '{}' is incomplete", path_.string(), tensors_[current_].name);
  partial_.file.sync();
  require_free(path_);
  fsdp::commit(partial_.file.path(), path_);
}

}  // namespace fsdp::gguf
