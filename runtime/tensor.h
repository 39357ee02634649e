#pragma once

#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

#include "fsdp/core/dtype.h"
#include "fsdp/core/shape.h"
#include "runtime/device.h"
#include "runtime/storage.h"

namespace fsdp {

template <class T>
constexpr DType dtype_of() {
  using Element = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Element, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<Element, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<Element, int64_t>) {
    return DType::kInt64;
  } else if constexpr (std::is_same_v<Element, int32_t>) {
    return DType::kInt32;
  } else {
    static_assert(std::is_same_v<Element, uint8_t>, "no DType for this element type");
    return DType::kUInt8;
  }
}

/// A dense row-major view of a storage. Copies share the elements, and constness does not reach them.
class Tensor {
 public:
  /// An undefined tensor stands for an optional argument that is left out.
  Tensor() = default;
  Tensor(std::shared_ptr<Storage> storage, const Shape& shape, DType dtype, int64_t offset_bytes = 0);

  /// Returns an uninitialised tensor for use on the device's compute stream.
  static Tensor empty(Device& device, const Shape& shape, DType dtype, Use use = Use::kActivations);
  /// Returns an uninitialised tensor for use on `stream`.
  static Tensor empty(Pool& pool, Stream& stream, const Shape& shape, DType dtype, Fit fit = Fit::kAny);

  /// A flat view of host memory that the caller keeps alive.
  static Tensor borrow(const void* data, int64_t numel, DType dtype, Space space = Space::kHost);
  template <std::ranges::contiguous_range Range>
  static Tensor borrow(Range& values) {
    return borrow(std::data(values), std::ssize(values), dtype_of<std::ranges::range_value_t<Range>>());
  }

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  int64_t numel() const { return shape_.numel(); }
  int64_t bytes() const { return numel() * size_of(dtype_); }
  Space space() const { return storage().space(); }
  Storage& storage() const;

  /// True if no other tensor can see these elements, so that overwriting them harms nobody.
  bool unique() const { return storage_.use_count() == 1 && storage_->owns_memory(); }

  /// The current address. Ask when work is enqueued, and do not keep it. Throws if the storage is unbound.
  std::byte* data() const { return storage().address(offset_bytes_); }

  /// The elements of a host tensor.
  template <class T>
  std::span<T> values() const {
    return {reinterpret_cast<T*>(host_data(dtype_of<T>())), static_cast<size_t>(numel())};
  }

  Tensor reshape(const Shape& shape) const;
  /// Entries `first` to `first + count` of dimension 0.
  Tensor slice(int64_t first, int64_t count) const;
  Tensor flatten() const { return reshape({numel()}); }

 private:
  std::byte* host_data(DType expected) const;

  std::shared_ptr<Storage> storage_;
  int64_t offset_bytes_ = 0;
  Shape shape_;
  DType dtype_ = DType::kFloat32;
};

/// Copies elements between a host tensor and a tensor on `device`, as Device::upload and Device::download do.
void upload(Device& device, const Tensor& to, const Tensor& from);
void download(Device& device, const Tensor& to, const Tensor& from);

/// A new tensor on `device` with these values.
template <std::ranges::contiguous_range Range>
Tensor to_device(Device& device, const Range& values, const Shape& shape) {
  const Tensor from = Tensor::borrow(values);
  Tensor tensor = Tensor::empty(device, shape, from.dtype());
  upload(device, tensor, from);
  return tensor;
}

/// The values of a tensor on `device`. Waits for the compute stream.
template <class T>
std::vector<T> to_host(Device& device, const Tensor& tensor) {
  std::vector<T> values(tensor.numel());
  download(device, Tensor::borrow(values), tensor);
  return values;
}

}  // namespace fsdp
