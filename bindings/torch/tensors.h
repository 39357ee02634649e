// Conversions between LibTorch's tensors and the job's, and storages that have no memory.
#pragma once

#include <algorithm>
#include <map>

#include "fsdp/torch.h"

namespace fsdp::libtorch::detail {

using torch::Tensor;

/// The dtypes that a job keeps. It keeps any other buffer as int32.
inline const std::map<c10::ScalarType, DLDataType>& storable_types() {
  static const std::map<c10::ScalarType, DLDataType> types{{c10::kFloat, {kDLFloat, 32, 1}},
                                                           {c10::kBFloat16, {kDLBfloat, 16, 1}},
                                                           {c10::kHalf, {kDLFloat, 16, 1}},
                                                           {c10::kInt, {kDLInt, 32, 1}},
                                                           {c10::kLong, {kDLInt, 64, 1}}};
  return types;
}

inline bool is_storable(const Tensor& tensor) { return storable_types().contains(tensor.scalar_type()); }

inline c10::ScalarType to_torch(DType dtype) {
  if (!is_compute_type(dtype)) throw Error("a precision must be fp32, bf16 or fp16");
  return dtype == DType::kFloat32 ? c10::kFloat : dtype == DType::kBFloat16 ? c10::kBFloat16 : c10::kHalf;
}

inline c10::Device to_torch(DLDevice device) {
  if (device.device_type == kDLCPU) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

inline Tensor borrow(const DLTensor& tensor) {
  const auto type = std::ranges::find_if(storable_types(), [&](const auto& each) {
    return each.second.code == tensor.dtype.code && each.second.bits == tensor.dtype.bits;
  });
  const c10::Device device = to_torch(tensor.device);
  return at::for_blob(tensor.data, c10::IntArrayRef(tensor.shape, tensor.ndim))
      .options(at::TensorOptions(type->first).device(device))
      .target_device(device)
      .make_tensor();
}

/// Shows the job a contiguous tensor, which must outlive the result.
inline DLTensor lend(const Tensor& tensor) {
  return {tensor.data_ptr(),
          tensor.is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tensor.device().index()},
          static_cast<int>(tensor.dim()),
          storable_types().at(tensor.scalar_type()),
          const_cast<int64_t*>(tensor.sizes().data()),
          nullptr,
          0};
}

/// Returns every rank's tensor, stacked in rank order. Collective.
inline Tensor all_gather(Job& job, const Tensor& own, const char* label) {
  const Tensor part = own.contiguous().unsqueeze(0);
  std::vector<int64_t> shape = part.sizes().vec();
  shape.front() = job.size();
  Tensor all = part.new_empty(shape);
  const DLTensor to = lend(all), from = lend(part);
  job.check(fsdp_all_gather(job.handle(), &to, &from, label));
  return all;
}

/// Overwrites a contiguous tensor with rank 0's. Collective.
inline void broadcast(Job& job, const Tensor& values, const char* label) {
  const DLTensor shared = lend(values);
  job.check(fsdp_broadcast(job.handle(), &shared, label));
}

/// Unlike Tensor::is_alias_of, this does not ask for the storages' memory.
inline bool share_storage(const Tensor& a, const Tensor& b) {
  return a.has_storage() && b.has_storage() && a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl();
}

/// Counts changes in place.
inline int64_t version_of(const Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// Makes a contiguous tensor over a storage of its own, which has no memory yet. If it has a dispatch `key`, so do its
/// views, and each operation on them passes through that key's fallback.
inline Tensor without_data(c10::IntArrayRef shape, c10::ScalarType type, c10::Device device,
                           c10::DispatchKeySet key = {}) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), c10::multiply_integers(shape) * c10::elementSize(type),
                       c10::DataPtr(nullptr, device));
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, device));
  Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys | key, c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

/// Makes every read of a storage throw `complaint`, or with null lets them through again.
template <class StorageImpl>
void guard(StorageImpl& storage, [[maybe_unused]] const std::string* complaint) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {  // Older releases cannot take it back.
    if (complaint == nullptr) return storage.clear_data_ptr_access_error_msg_();
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(*complaint);
  }
}

/// Frees a storage's memory for good, and makes every read throw `complaint`.
inline void retire(const c10::Storage& storage, const std::string& complaint) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(complaint);
}

/// Returns the object that a tensor's storage points to, if the tensor has the key and the storage has the deleter.
template <class Owner>
Owner* owner_of(const Tensor& tensor, c10::DispatchKey key, c10::DeleterFnPtr deleter) {
  if (!tensor.defined() || !tensor.key_set().has(key) || !tensor.has_storage()) return nullptr;
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Owner>(deleter);
}

}  // namespace fsdp::libtorch::detail
