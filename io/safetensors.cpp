#include "io/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstring>

#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kMetadataKey = "__metadata__";

using DTypeName = std::pair<DType, std::string_view>;
constexpr std::array<DTypeName, 10> kDTypeNames{{{DType::kFloat32, "F32"},
                                                 {DType::kBFloat16, "BF16"},
                                                 {DType::kFloat16, "F16"},
                                                 {DType::kFloat64, "F64"},
                                                 {DType::kInt64, "I64"},
                                                 {DType::kInt32, "I32"},
                                                 {DType::kInt16, "I16"},
                                                 {DType::kInt8, "I8"},
                                                 {DType::kUInt8, "U8"},
                                                 {DType::kBool, "BOOL"}}};

std::string read_header(const File& file) {
  const int64_t size = file.size();
  require(size >= kLengthBytes, "it has only {} bytes", size);
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  require(std::memcmp(&length, "version ", sizeof length) != 0, "it is a Git LFS pointer, which git lfs pull replaces");
  require(std::memcmp(&length, "PK\3\4", 4) != 0, "it is a zip archive, as torch.save writes, and needs converting");
  require(length <= kMaxHeaderBytes, "its header claims {} bytes, past the limit of {}", length, kMaxHeaderBytes);
  require(static_cast<int64_t>(length) <= size - kLengthBytes, "it ends inside its header");
  std::string header(length, '\0');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(header)));
  return header;
}

std::vector<int64_t> parse_counts(const Json& entry, const char* key, const std::string& name) {
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{Shape::kMaxNumel};
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_count)) {
    fail("tensor {} has no valid {}", quote(name), key);
  }
  return list->get<std::vector<int64_t>>();
}

StoredTensor parse_entry(const std::string& name, const Json& entry, int64_t data_start) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail("tensor {} has no dtype", quote(name));
  const auto& dtype_name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find(kDTypeNames, std::string_view(dtype_name), &DTypeName::second);
  if (known == kDTypeNames.end()) fail("tensor {} has the unsupported dtype {}", quote(name), quote(dtype_name));

  StoredTensor tensor{{name, known->first, Shape(parse_counts(entry, "shape", name))}};
  const std::vector<int64_t> offsets = parse_counts(entry, "data_offsets", name);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != tensor.bytes()) {
    fail("the data_offsets of tensor {} do not match its shape {}", quote(name), tensor.shape);
  }
  tensor.offset_bytes = data_start + offsets[0];
  return tensor;
}

Metadata parse_metadata(const Json& entry) {
  if (entry.is_null()) return {};
  require(entry.is_object() && std::all_of(entry.begin(), entry.end(), [](const Json& v) { return v.is_string(); }),
          "its metadata is not a map of strings");
  return entry.get<Metadata>();
}

/// The tensors must tile the rest of the file exactly.
void check_coverage(const StoredTensors& tensors, int64_t data_start, int64_t file_bytes) {
  std::vector<const StoredTensor*> ordered;
  for (const auto& [name, tensor] : tensors) ordered.push_back(&tensor);
  std::ranges::sort(ordered, {}, [](const StoredTensor* each) { return std::pair(each->offset_bytes, each->bytes()); });
  int64_t end = data_start;
  for (const StoredTensor* tensor : ordered) {
    if (tensor->offset_bytes != end) fail("tensor {} overlaps another or follows a hole", quote(tensor->name));
    end += tensor->bytes();
  }
  require(end <= file_bytes, "it is truncated, at {} of {} bytes", file_bytes, end);
  require(end == file_bytes, "{} bytes follow its last tensor", file_bytes - end);
}

/// The bytes of `piece`, and where they lie if it holds the elements of `name` from `first` on.
std::pair<int64_t, std::span<std::byte>> locate(const StoredTensors& tensors, std::string_view name, int64_t first,
                                                const Tensor& piece, const Path& path) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) fail("{} has no tensor {}", path.string(), quote(name));
  const StoredTensor& tensor = found->second;
  require(piece.space() == Space::kHost && piece.dtype() == tensor.dtype && first >= 0 &&
              first + piece.numel() <= tensor.shape.numel(),
          "{} elements of {} from {} on are not a host piece of '{}', which is {} {}", piece.numel(), piece.dtype(),
          first, name, tensor.dtype, tensor.shape);
  return {tensor.offset_bytes + first * size_of(tensor.dtype), {piece.data(), static_cast<size_t>(piece.bytes())}};
}

/// Places the tensors and returns the start of the file. Wider types come first, which keeps all of them aligned.
std::string lay_out(std::vector<TensorInfo> infos, const Metadata& metadata, StoredTensors& tensors) {
  std::ranges::sort(
      infos, {}, [](const TensorInfo& each) { return std::pair(-size_of(each.dtype), std::string_view(each.name)); });
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t end = 0;
  for (const TensorInfo& info : infos) {
    const auto [added, is_new] = tensors.try_emplace(info.name, StoredTensor{info, end});
    require(is_new && info.name != kMetadataKey, "the tensor name '{}' is taken", info.name);
    const int64_t start = std::exchange(end, end + added->second.bytes());
    header[info.name] = {{"dtype", std::ranges::find(kDTypeNames, info.dtype, &DTypeName::first)->second},
                         {"shape", std::vector(info.shape.extents().begin(), info.shape.extents().end())},
                         {"data_offsets", {start, end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), kLengthBytes), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (auto& [name, tensor] : tensors) tensor.offset_bytes += std::ssize(text);
  return text;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const Path& path) : file_(path, File::Mode::kRead) {
  try {
    const std::string text = read_header(file_);
    const int64_t data_start = kLengthBytes + std::ssize(text);
    const Json header = parse_json_object(text, "its header");
    for (const auto& item : header.items()) {
      if (item.key() == kMetadataKey) {
        metadata_ = parse_metadata(item.value());
      } else {
        tensors_.emplace(item.key(), parse_entry(item.key(), item.value(), data_start));
      }
    }
    check_coverage(tensors_, data_start, file_.size());
  } catch (const Error& error) {
    fail("{} is not a sound safetensors file: {}. Fetch or export it again", path.string(), error.what());
  }
}

void SafetensorsReader::read(std::string_view name, int64_t first, const Tensor& to) const {
  const auto [offset, bytes] = locate(tensors_, name, first, to, path());
  file_.read(offset, bytes);
}

SafetensorsWriter::SafetensorsWriter(Path path, std::vector<TensorInfo> tensors, const Metadata& metadata)
    : path_(std::move(path)),
      header_(lay_out(std::move(tensors), metadata, tensors_)),
      file_(path_.string() + ".partial", File::Mode::kCreate) {
  for (const auto& [name, tensor] : tensors_) written_[name] = 0;
}

SafetensorsWriter::~SafetensorsWriter() {
  std::error_code ignored;
  std::filesystem::remove(file_.path(), ignored);
}

void SafetensorsWriter::append(std::string_view name, const Tensor& from) {
  const auto written = written_.find(name);
  const auto [offset, bytes] = locate(tensors_, name, written == written_.end() ? 0 : written->second, from, path_);
  file_.write(offset, bytes);
  written->second += from.numel();
}

void SafetensorsWriter::commit() {
  for (const auto& [name, tensor] : tensors_) {
    require(written_[name] == tensor.shape.numel(), "cannot finish {}: '{}' has {} of its {} elements", path_.string(),
            name, written_[name], tensor.shape.numel());
  }
  file_.write(0, std::as_bytes(std::span(header_)));
  file_.sync();
  fsdp::commit(file_.path(), path_);
}

}  // namespace fsdp
