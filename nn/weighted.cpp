#include "nn/weighted.h"

#include "fsdp/nn/functional.h"
#include "runtime/check.h"

namespace fsdp::nn {

Weighted Weighted::cast(std::string_view operation, const Variable& x, const Variable& weight, const Variable& bias) {
  const std::optional<DType> autocast = x.context().autocast();
  const std::optional<DType> chosen = autocast ? autocast : narrow_dtype(x, weight);
  const DType dtype = chosen.value_or(weight.dtype());
  require(chosen || x.dtype() == dtype,
          "{} cannot apply a weight of {} to an input of {}. Cast the input, or use Autocast", operation, dtype,
          x.dtype());
  const auto fit = [dtype](const Variable& v) {
    return !v.defined() || v.dtype() == DType::kFloat32 ? v : nn::cast(v, dtype);
  };
  return {nn::cast(x, dtype), fit(weight), fit(bias)};
}

Tensor passing_cast(Context& context, const Tensor& x, DType dtype) {
  if (!x.defined() || x.dtype() == dtype) return x;
  Tensor y = context.empty(x.shape(), dtype);
  kernels::copy(context.backend(), y, x);
  return y;
}

}  // namespace fsdp::nn
