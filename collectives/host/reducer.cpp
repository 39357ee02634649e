#include "collectives/host/reducer.h"

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/host_math.h"
#include "runtime/dtype_cases.h"

namespace fsdp {
namespace {

using kernels::cpu::scale_now;

/// Integers wrap around.
template <class T>
T sum(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<std::make_unsigned_t<T>>(a) + static_cast<std::make_unsigned_t<T>>(b));
  } else {
    return a + b;
  }
}

template <class T>
T maximum(T a, T b) {
  return b > a || std::isnan(b) ? b : a;
}

}  // namespace

void Reducer::start(Reduction reduction, DType dtype, int64_t numel) {
  reduction_ = reduction;
  dtype_ = dtype;
  numel_ = numel;
  first_ = true;
  total_.assign(numel * size_of(is_compute_type(dtype) ? DType::kFloat32 : dtype), std::byte{0});
}

void Reducer::add(const std::byte* values) {
  switch (dtype_) {
    case DType::kFloat64: return combine<double>(values);
    case DType::kInt64: return combine<int64_t>(values);
    case DType::kInt32: return combine<int32_t>(values);
    case DType::kUInt8: return combine<uint8_t>(values);
    case DType::kFloat32:
    case DType::kBFloat16:
    case DType::kFloat16: break;
    case DType::kInt16:
    case DType::kInt8:
    case DType::kBool: refuse_dtype("a reduction", dtype_);
  }
  if (reduction_ == Reduction::kSum) return scale_now({total_.data(), DType::kFloat32, true}, {values, dtype_}, numel_);
  widened_.resize(numel_);
  scale_now({widened_.data()}, {values, dtype_}, numel_);
  combine<float>(widened_.data());
}

void Reducer::store(std::byte* result) const {
  if (is_compute_type(dtype_)) return scale_now({result, dtype_}, {total_.data()}, numel_);
  std::memcpy(result, total_.data(), total_.size());
}

template <class T>
void Reducer::combine(const void* values) {
  const std::span total(reinterpret_cast<T*>(total_.data()), numel_);
  const T* next = static_cast<const T*>(values);
  if (reduction_ == Reduction::kSum) {
    for (T& value : total) value = sum(value, *next++);
  } else if (first_) {
    std::memcpy(total.data(), next, total.size_bytes());
  } else {
    for (T& value : total) value = maximum(value, *next++);
  }
  first_ = false;
}

}  // namespace fsdp
