// Checks what C callers pass, and converts it both ways.
#pragma once

#include <span>
#include <string_view>

#include "fsdp/fsdp.h"
#include "runtime/tensor.h"

namespace fsdp::bindings {

void require_pointer(const void* pointer, std::string_view name);

template <class T>
T& dereference(T* pointer, std::string_view name) {
  require_pointer(pointer, name);
  return *pointer;
}

/// Neither null nor empty.
std::string to_text(const char* text, std::string_view name);

void require_array(const void* elements, int32_t count, std::string_view name);

template <class T>
std::span<T> to_span(T* elements, int32_t count, std::string_view name) {
  require_array(elements, count, name);
  return {elements, static_cast<size_t>(count)};
}

/// Fields that the caller's release lacks are zero, and those that this one lacks must be.
void read_sized(void* to, size_t size, size_t first_size, const void* from, std::string_view name);

/// A structure that starts with its size, which was `first_size` in the first release.
template <class T>
T read_sized(const T* given, size_t first_size, std::string_view name) {
  T own{};
  read_sized(&own, sizeof own, first_size, given, name);
  return own;
}

void require_choice(int32_t value, int32_t last, std::string_view name);

/// For an enumeration whose values are those of the C constants from 0 to `last`.
template <class Enum>
Enum to_choice(int32_t value, int32_t last, std::string_view name) {
  require_choice(value, last, name);
  return static_cast<Enum>(value);
}

inline DType to_dtype(int32_t dtype, std::string_view name) { return to_choice<DType>(dtype, FSDP_FP16, name); }
DType to_dtype(DLDataType dtype, std::string_view name);
Shape to_shape(const int64_t* extents, int32_t dims, std::string_view name);

/// Returns a view of the caller's dense tensor, which must be in that space.
Tensor borrow(const DLTensor& tensor, std::string_view name, Space space = Space::kHost);

DLDevice to_dlpack(const Device& device, Space space);
/// The result points into `shape`, which is the tensor's or a lasting copy of it.
DLTensor to_dlpack(const Device& device, const Tensor& tensor, const Shape& shape);

}  // namespace fsdp::bindings
