#include "sharding/weight_format.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/host_math.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/nf4/nf4.h"
#include "runtime/arithmetic.h"
#include "runtime/dtype_cases.h"

namespace fsdp {
namespace {

using kernels::Nf4Block;

std::span<Nf4Block> nf4_blocks(const Tensor& stored) {
  return {reinterpret_cast<Nf4Block*>(stored.data()), stored.bytes() / sizeof(Nf4Block)};
}

std::vector<float> round_trip(const Tensor& weights, WeightFormat format) {
  const int64_t numel = stored_numel(format, weights.numel());
  std::vector<std::byte> bytes(numel * size_of(stored_dtype(format)));
  const Tensor stored = Tensor::borrow(bytes.data(), numel, stored_dtype(format));
  std::vector<float> rounded(weights.numel());
  encode_now(stored, weights, format);
  decode_now(Tensor::borrow(rounded), stored, format);
  return rounded;
}

}  // namespace

std::string_view to_string(WeightFormat format) {
  return format == WeightFormat::kNf4 ? "nf4" : to_string(stored_dtype(format));
}

WeightFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return WeightFormat::kFloat32;
    case DType::kBFloat16: return WeightFormat::kBFloat16;
    case DType::kFloat16:
      return WeightFormat::kFloat16;
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  refuse_dtype("a frozen weight", dtype);
}

DType stored_dtype(WeightFormat format) {
  switch (format) {
    case WeightFormat::kBFloat16: return DType::kBFloat16;
    case WeightFormat::kFloat16: return DType::kFloat16;
    case WeightFormat::kNf4: return DType::kUInt8;
    case WeightFormat::kFloat32: break;
  }
  return DType::kFloat32;
}

int64_t stored_numel(WeightFormat format, int64_t weights) {
  return format == WeightFormat::kNf4 ? ceil_div(weights, Nf4Block::kWeights) * int64_t{sizeof(Nf4Block)} : weights;
}

int64_t block_weights(WeightFormat format) { return format == WeightFormat::kNf4 ? Nf4Block::kWeights : 1; }

void decode(Executor on, const Tensor& weights, const Tensor& stored, WeightFormat format) {
  format == WeightFormat::kNf4 ? kernels::decode_nf4(on, weights, stored) : kernels::copy(on, weights, stored);
}

void encode_now(const Tensor& stored, const Tensor& weights, WeightFormat format) {
  if (format == WeightFormat::kNf4) return kernels::encode_nf4_now(nf4_blocks(stored), weights.values<float>());
  kernels::cpu::scale_now({stored.data(), stored.dtype()}, {weights.data()}, weights.numel());
}

void decode_now(const Tensor& weights, const Tensor& stored, WeightFormat format) {
  if (format == WeightFormat::kNf4) return kernels::decode_nf4_now(weights.values<float>(), nf4_blocks(stored));
  kernels::cpu::scale_now({weights.data()}, {stored.data(), stored.dtype()}, weights.numel());
}

bool holds_exactly(WeightFormat format, const Tensor& weights) {
  return std::ranges::equal(round_trip(weights, format), weights.values<float>());
}

ReadWeights as_stored(ReadWeights read, int64_t numel, WeightFormat format) {
  return [read = std::move(read), numel, format](int64_t first, const Tensor& to) {
    const int64_t block = block_weights(format);
    const int64_t start = first / block * block;
    std::vector<float> exact(std::min(round_up(first + to.numel(), block), numel) - start);
    read(start, Tensor::borrow(exact));
    const std::vector<float> rounded = round_trip(Tensor::borrow(exact), format);
    std::copy_n(rounded.begin() + (first - start), to.numel(), to.values<float>().begin());
  };
}

/// Checkpoints keep these sums, so the formula never changes.
void Fingerprint::add(int64_t first, const Tensor& weights) {
  auto position = static_cast<uint64_t>(first);
  uint64_t sum = 0;
  for (const float weight : weights.values<float>()) {
    uint64_t mixed = (++position * 0x9e3779b97f4a7c15 ^ std::bit_cast<uint32_t>(weight)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 32) * 0x94d049bb133111eb;
    sum += mixed ^ mixed >> 32;
  }
  sum_ += sum;
}

}  // namespace fsdp
