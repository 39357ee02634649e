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

Weighted Weighted::cast_beside(const LowRank& low_rank) const {
  if (!low_rank.x.defined()) return {};
  const Shape &thin = low_rank.x.shape(), &matrix = low_rank.weight.shape();
  require(matrix.dims() == 2 && thin == x.shape().with(-1, matrix[1]),
          "a low-rank product cannot apply a weight of shape {} to an input of shape {}, beside an input of shape {}",
          matrix, thin, x.shape());
  const bool fits = low_rank.weight.dtype() == DType::kFloat32;
  return {nn::cast(low_rank.x, x.dtype()), fits ? low_rank.weight : nn::cast(low_rank.weight, x.dtype())};
}

Tensor passing_cast(Context& context, const Tensor& x, DType dtype) {
  if (!x.defined() || x.dtype() == dtype) return x;
  Tensor y = context.empty(x.shape(), dtype);
  kernels::copy(context.backend(), y, x);
  return y;
}

}  // namespace fsdp::nn
