#include "bindings/arguments.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/check.h"

namespace fsdp::bindings {
namespace {

static_assert(static_cast<int>(DType::kFloat32) == FSDP_FP32 && static_cast<int>(DType::kBFloat16) == FSDP_BF16 &&
              static_cast<int>(DType::kFloat16) == FSDP_FP16);

constexpr std::array<std::pair<DType, DLDataType>, 5> kTypes{{{DType::kFloat32, {kDLFloat, 32, 1}},
                                                              {DType::kBFloat16, {kDLBfloat, 16, 1}},
                                                              {DType::kFloat16, {kDLFloat, 16, 1}},
                                                              {DType::kInt32, {kDLInt, 32, 1}},
                                                              {DType::kInt64, {kDLInt, 64, 1}}}};

/// Far more than any release will have, so that a size that was never set is not followed into other memory.
constexpr size_t kMaxStructBytes = 1024;

bool is_dense(const Shape& shape, const int64_t* strides) {
  if (strides == nullptr || shape.numel() == 0) return true;
  int64_t expected = 1;
  for (int dim = shape.dims() - 1; dim >= 0; expected *= shape[dim--]) {
    if (shape[dim] != 1 && strides[dim] != expected) return false;
  }
  return true;
}

}  // namespace

void require_pointer(const void* pointer, std::string_view name) {
  require(pointer != nullptr, "{} is null, which this call does not allow", name);
}

std::string to_text(const char* text, std::string_view name) {
  require(dereference(text, name) != '\0', "{} is empty, which this call does not allow", name);
  return text;
}

void require_array(const void* elements, int32_t count, std::string_view name) {
  require(count >= 0, "{} cannot have {} elements", name, count);
  if (count > 0) require_pointer(elements, name);
}

void read_sized(void* to, size_t size, size_t first_size, const void* from, std::string_view name) {
  const size_t given = dereference(static_cast<const size_t*>(from), name);
  require(given >= first_size && given <= kMaxStructBytes, "the size field of {} is {}. Set it to sizeof({})", name,
          given, name);
  const auto unknown = std::span(static_cast<const char*>(from), given).subspan(std::min(given, size));
  require(std::ranges::all_of(unknown, [](char byte) { return byte == 0; }),
          "{} has fields that fsdp {} does not know. Leave them zero, or install a later release", name,
          fsdp_version());
  std::memcpy(to, from, std::min(given, size));
}

void require_choice(int32_t value, int32_t last, std::string_view name) {
  require(value >= 0 && value <= last, "{} is {}. Give one of its constants in fsdp.h, which go from 0 to {}", name,
          value, last);
}

DType to_dtype(DLDataType dtype, std::string_view name) {
  for (const auto& [own, theirs] : kTypes) {
    if (theirs.code == dtype.code && theirs.bits == dtype.bits && theirs.lanes == dtype.lanes) return own;
  }
  fail("'{}' has DLPack's type code {} with {} bits and {} lane(s). Give fp32, bf16, fp16, int32 or int64", name,
       dtype.code, dtype.bits, dtype.lanes);
}

Shape to_shape(const int64_t* extents, int32_t dims, std::string_view name) {
  require(dims <= Shape::kMaxDims, "'{}' has {} dimensions, but the limit is {}", name, dims, Shape::kMaxDims);
  const std::span given = to_span(extents, dims, fmt::format("the shape of '{}'", name));
  try {
    return Shape(given);
  } catch (const Error& error) {
    fail("'{}': {}", name, error.what());
  }
}

Tensor borrow(const DLTensor& tensor, std::string_view name, Space space) {
  if (space == Space::kHost) {
    require(tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost,
            "the tensor for '{}' is not in host memory. Copy it there, and give kDLCPU as its device", name);
  } else {
    require(tensor.device.device_type == kDLCUDA, "the tensor for '{}' is not on the job's GPU. Copy it there", name);
  }
  const DType dtype = to_dtype(tensor.dtype, name);
  const Shape shape = to_shape(tensor.shape, tensor.ndim, name);
  require(is_dense(shape, tensor.strides), "the tensor for '{}' is not dense and row-major. Make it contiguous", name);
  if (shape.numel() == 0) return Tensor::borrow(tensor.data, 0, dtype, space).reshape(shape);
  require_pointer(tensor.data, fmt::format("the data of '{}'", name));
  return Tensor::borrow(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, shape.numel(), dtype, space)
      .reshape(shape);
}

DLDevice to_dlpack(const Device& device, Space space) {
  return space == Space::kHost ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device.ordinal()};
}

DLTensor to_dlpack(const Device& device, const Tensor& tensor, const Shape& shape) {
  return {.data = device.dry() ? nullptr : tensor.data(),
          .device = to_dlpack(device, tensor.space()),
          .ndim = shape.dims(),
          .dtype = std::ranges::find(kTypes, tensor.dtype(), &std::pair<DType, DLDataType>::first)->second,
          .shape = const_cast<int64_t*>(shape.extents().data())};
}

}  // namespace fsdp::bindings
