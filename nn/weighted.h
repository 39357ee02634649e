// How the operations that multiply an input by a weight, and add a bias, settle on one dtype.
#pragma once

#include <string_view>

#include "fsdp/nn/functional.h"
#include "nn/autograd.h"

namespace fsdp::nn {

/// The input is in the dtype of the product. The weight and the bias are in that or in fp32, which stays as it is, so
/// that its gradient is written in fp32.
struct Weighted {
  /// `operation` is for errors. The bias may be undefined.
  static Weighted cast(std::string_view operation, const Variable& x, const Variable& weight, const Variable& bias);

  /// Casts a thin product that is to be added to this one. Its variables are undefined if there is none.
  Weighted cast_beside(const LowRank& low_rank) const;

  Variable x, weight, bias;
};

/// `x` in `dtype`: a copy that backward makes again, since keeping one of every weight would undo the sharding.
Tensor passing_cast(Context& context, const Tensor& x, DType dtype);

/// Returns the half type in which a layer runs where an fp32 buffer meets it: as its weight, or by having widened its
/// input. Returns nothing for any other dtypes.
inline std::optional<DType> narrow_dtype(const Variable& x, const Variable& weight) {
  if (!weight.defined() || x.dtype() == weight.dtype() || !is_compute_type(x.dtype())) return std::nullopt;
  if (x.dtype() == DType::kFloat32) return weight.dtype();
  return weight.dtype() == DType::kFloat32 && !weight.requires_grad() ? std::optional(x.dtype()) : std::nullopt;
}

}  // namespace fsdp::nn
