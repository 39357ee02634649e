#include "trainer/gguf/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/cpu/host_math.h"
#include "runtime/check.h"
#include "sharding/weights_writer.h"

namespace fsdp::gguf {
namespace {

constexpr int64_t kChunkElements = 1 << 20;
constexpr float kFp16Overflow = 65520;
constexpr float kQ8Steps = 127;

DType half_dtype(Type type) { return type == Type::kBFloat16 ? DType::kBFloat16 : DType::kFloat16; }

/// These are the bytes that ggml's own quantizer gives.
std::vector<std::byte> quantize_q8(std::span<const float> values) {
  const int64_t blocks = std::ssize(values) / kQ8BlockElements;
  std::vector<std::byte> bytes(blocks * kQ8BlockBytes);
  std::vector<float> scales(blocks);
  for (int64_t i = 0; i < blocks; ++i) {
    const std::span block = values.subspan(i * kQ8BlockElements, kQ8BlockElements);
    float largest = 0;
    for (const float value : block) largest = std::max(largest, std::abs(value));
    scales[i] = largest / kQ8Steps;
    const float inverse = std::isnormal(scales[i]) ? 1 / scales[i] : 0;
    std::ranges::transform(block, &bytes[i * kQ8BlockBytes + 2],
                           [&](float value) { return static_cast<std::byte>(std::lround(value * inverse)); });
  }
  std::vector<uint16_t> halves(blocks);
  kernels::cpu::scale_now({halves.data(), DType::kFloat16}, {scales.data()}, blocks);
  for (int64_t i = 0; i < blocks; ++i) std::memcpy(&bytes[i * kQ8BlockBytes], &halves[i], sizeof halves[i]);
  return bytes;
}

void append_as(Type type, std::span<const float> values, Writer& file) {
  if (type == Type::kFloat32) return file.append(std::as_bytes(values));
  if (type == Type::kQ8) return file.append(quantize_q8(values));
  std::vector<uint16_t> halves(values.size());
  kernels::cpu::scale_now({halves.data(), half_dtype(type)}, {values.data()}, std::ssize(values));
  file.append(std::as_bytes(std::span(halves)));
}

void require_fit(std::span<const float> values, Type type, const std::string& name) {
  require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
          "'{}' holds NaN or infinity, so the model is damaged. Export an earlier checkpoint", name);
  if (type == Type::kFloat32) return;
  const float limit = type == Type::kBFloat16 ? 0x1.ffp127F : type == Type::kQ8 ? kQ8Steps * 65504 : kFp16Overflow;
  require(std::ranges::all_of(values, [&](float value) { return std::abs(value) < limit; }),
          "'{}' has a value that is too large for {}. Export as {}fp32", name,
          type == Type::kQ8 ? "q8_0" : to_string(half_dtype(type)), type == Type::kBFloat16 ? "" : "bf16 or ");
}

/// Reads whole rows of one of the file's tensors.
class RowReader {
 public:
  RowReader(const Conversion& tensor, const Parameters& parameters, Type type, const ExportedTensors* stochastic)
      : tensor_(tensor), parameters_(parameters), type_(type), stochastic_(stochastic), width_(tensor.shape.back()) {}

  std::vector<float> read(int64_t first, int64_t count) const {
    std::vector<float> values(count * width_);
    if (tensor_.transposed) {
      read_transposed(first, count, values);
    } else {
      read_rows(first, count, values);
    }
    for (auto row = values.begin(); tensor_.column && row != values.end(); row += width_) {
      const std::vector<float> before(row, row + width_);
      for (int64_t i = 0; i < width_; ++i) row[i] = before[tensor_.column(i)];
    }
    if (tensor_.change) {
      std::ranges::transform(values, values.begin(), tensor_.change);
      require_fit(values, type_, tensor_.parameter);
    }
    return values;
  }

 private:
  /// Rounding comes before any reordering, so that the values are those of an exported folder.
  void read_range(int64_t first, std::span<float> values) const {
    const Tensor to = Tensor::borrow(values.data(), std::ssize(values), DType::kFloat32);
    parameters_.read(tensor_.parameter, first, to);
    require_fit(values, type_, tensor_.parameter);
    if (stochastic_ != nullptr) round_as_exported(to, half_dtype(type_), *stochastic_, tensor_.parameter, first);
  }

  void read_rows(int64_t first, int64_t count, std::span<float> values) const {
    const auto source = [&](int64_t i) { return tensor_.row ? tensor_.row(first + i) : first + i; };
    for (int64_t begin = 0, end = 1; begin < count; begin = end++) {
      while (end < count && source(end) == source(end - 1) + 1) ++end;
      read_range(source(begin) * width_, values.subspan(begin * width_, (end - begin) * width_));
    }
  }

  void read_transposed(int64_t first, int64_t count, std::span<float> values) const {
    std::vector<float> column(count);
    for (int64_t i = 0; i < width_; ++i) {
      read_range(i * tensor_.shape.front() + first, column);
      for (int64_t row = 0; row < count; ++row) values[row * width_ + i] = column[row];
    }
  }

  const Conversion& tensor_;
  const Parameters& parameters_;
  Type type_;
  const ExportedTensors* stochastic_;  // It is null unless values are rounded stochastically.
  int64_t width_;
};

}  // namespace

Type stored_type(const Conversion& tensor, Type matrices) {
  if (tensor.shape.size() == 1 || tensor.stays_fp32) return Type::kFloat32;
  return matrices == Type::kQ8 && tensor.shape.back() % kQ8BlockElements != 0 ? Type::kFloat16 : matrices;
}

void write_tensors(std::span<const Conversion> tensors, const Parameters& parameters, Type matrices, Rounding rounding,
                   Writer& file) {
  const ExportedTensors exported(parameters.arrays);
  for (const Conversion& tensor : tensors) {
    const Type type = stored_type(tensor, matrices);
    if (tensor.parameter.empty()) {
      append_as(type, tensor.constants, file);
      continue;
    }
    const bool is_half = type == Type::kFloat16 || type == Type::kBFloat16;
    const RowReader reader(tensor, parameters, type,
                           is_half && rounding == Rounding::kStochastic ? &exported : nullptr);
    const int64_t rows = std::accumulate(tensor.shape.begin(), tensor.shape.end() - 1, int64_t{1}, std::multiplies());
    const int64_t step = std::max<int64_t>(kChunkElements / tensor.shape.back(), 1);
    for (int64_t row = 0; row < rows; row += step) append_as(type, reader.read(row, std::min(step, rows - row)), file);
  }
}

}  // namespace fsdp::gguf
