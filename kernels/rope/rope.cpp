#include "kernels/rope/rope.h"

#include <array>
#include <utility>

#include "kernels/operands.h"
#include "kernels/rope/calls.h"

namespace fsdp::kernels {
namespace {

using Named = Operands::Named;

/// Moves queries, keys and values between their own tensors and a packed one, into it unless `backward`.
void rotate_parts(const Operands& use, Named packed, const std::array<Named, 3>& parts, const Tensor& angles,
                  bool backward) {
  const auto& [q, k, v] = parts;
  const DType dtype = packed.tensor.dtype();
  const Shape& shape = packed.tensor.shape();
  const int64_t size = angles.shape().columns();
  const call::Out whole = use.out(packed);
  const float* table = use.array<float>({"angles", angles}, angles.numel());
  use.check_fit(shape.dims() == 3 && angles.shape() == Shape{shape[1], size} && size > 0 && size % 2 == 0, packed,
                {"angles", angles}, "they must be [B, T, (H + 2 * G) * D] and [T, D], with D even");
  for (const Named& part : parts) {
    use.in(part, dtype);
    const int64_t width = part.tensor.shape().columns();
    use.check_fit(part.tensor.shape() == shape.with(2, width) && width % size == 0, part, {"angles", angles},
                  "the first must hold whole heads of size D, for each token of the batch");
  }
  use.check_same_shape(k, v);
  use.check_fit(q.tensor.shape()[2] + 2 * k.tensor.shape()[2] == shape[2], packed, q,
                "the first must be as wide as queries, keys and values together");

  int64_t column = 0;
  for (const Named& part : parts) {
    const int64_t width = part.tensor.shape()[2];
    if (part.tensor.numel() == 0) continue;
    void* apart = use.address(part);
    void* inside = static_cast<std::byte*>(whole.data) + std::exchange(column, column + width) * size_of(dtype);
    use.launch(call::Rotate{.y = {backward ? apart : inside, dtype},
                            .x = {backward ? inside : apart, dtype},
                            .angles = &part == &v ? nullptr : table,
                            .y_stride = backward ? width : shape[2],
                            .x_stride = backward ? shape[2] : width,
                            .tokens = shape.rows(),
                            .length = shape[1],
                            .heads = width / size,
                            .pairs = size / 2,
                            .direction = backward ? -1.0f : 1.0f});
  }
}

}  // namespace

void rope(Executor on, const Tensor& qkv, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& angles) {
  rotate_parts({"rope", on}, {"qkv", qkv}, {{{"q", q}, {"k", k}, {"v", v}}}, angles, false);
}

void rope_backward(Executor on, const Tensor& dq, const Tensor& dk, const Tensor& dv, const Tensor& dqkv,
                   const Tensor& angles) {
  rotate_parts({"rope_backward", on}, {"dqkv", dqkv}, {{{"dq", dq}, {"dk", dk}, {"dv", dv}}}, angles, true);
}

}  // namespace fsdp::kernels
