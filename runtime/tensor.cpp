#include "runtime/tensor.h"

#include "runtime/check.h"

namespace fsdp {
namespace {

void check_transfer(const Device& device, const Tensor& on_device, const Tensor& on_host) {
  require(on_device.numel() == on_host.numel() && on_device.dtype() == on_host.dtype(),
          "cannot copy between {} {} on the device and {} {} on the host", on_device.dtype(), on_device.shape(),
          on_host.dtype(), on_host.shape());
  require(on_device.space() == device.space() && on_host.space() == Space::kHost,
          "a transfer needs one tensor on the device and one on the host");
}

}  // namespace

Tensor::Tensor(std::shared_ptr<Storage> storage, const Shape& shape, DType dtype, int64_t offset_bytes)
    : storage_(std::move(storage)), offset_bytes_(offset_bytes), shape_(shape), dtype_(dtype) {
  require(offset_bytes >= 0 && offset_bytes + bytes() <= storage_->bytes(),
          "{} {} at byte {} does not fit a storage of {} bytes", dtype, shape, offset_bytes, storage_->bytes());
}

Tensor Tensor::empty(Device& device, const Shape& shape, DType dtype, Use use) {
  return empty(device.pool(use), device.compute(), shape, dtype);
}

Tensor Tensor::empty(Pool& pool, Stream& stream, const Shape& shape, DType dtype, Fit fit) {
  auto storage = std::make_shared<Storage>(pool.space(), shape.numel() * size_of(dtype));
  storage->bind(pool.allocate(storage->bytes(), stream, fit));
  return {std::move(storage), shape, dtype};
}

Tensor Tensor::borrow(const void* data, int64_t numel, DType dtype, Space space) {
  auto storage = std::make_shared<Storage>(space, numel * size_of(dtype));
  storage->borrow(static_cast<std::byte*>(const_cast<void*>(data)));
  return {std::move(storage), {numel}, dtype};
}

Storage& Tensor::storage() const {
  require(defined(), "an undefined tensor was used");
  return *storage_;
}

std::byte* Tensor::host_data(DType expected) const {
  require(space() == Space::kHost, "the host cannot read a tensor on the device; copy it with to_host");
  require(dtype_ == expected, "a tensor of {} was read as {}", dtype_, expected);
  return data();
}

Tensor Tensor::reshape(const Shape& shape) const {
  require(shape.numel() == numel(), "cannot reshape {} to {}", shape_, shape);
  Tensor view = *this;
  view.shape_ = shape;
  return view;
}

Tensor Tensor::slice(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && count <= shape_[0] - first, "cannot take {} entries from {} on, out of {}", count,
          first, shape_);
  Tensor view = *this;
  view.shape_ = shape_.with(0, count);
  view.offset_bytes_ += first * shape_.with(0, 1).numel() * size_of(dtype_);
  return view;
}

void upload(Device& device, const Tensor& to, const Tensor& from) {
  check_transfer(device, to, from);
  device.upload(to.data(), from.data(), to.bytes());
}

void download(Device& device, const Tensor& to, const Tensor& from) {
  check_transfer(device, from, to);
  device.download(to.data(), from.data(), to.bytes());
}

}  // namespace fsdp
