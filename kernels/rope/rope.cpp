#include "kernels/rope/rope.h"

#include "kernels/elementwise/elementwise.h"
#include "kernels/operands.h"
#include "kernels/rope/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

void rotate_heads(Executor on, std::string_view kernel, Operands::Named y, Operands::Named x, const Tensor& angles,
                  int64_t head_size, float direction) {
  const Operands use(kernel, on);
  const Shape& shape = x.tensor.shape();
  require(shape.dims() == 3 && head_size > 0 && shape[2] % head_size == 0,
          "{} with heads of size {} needs a shape of [batch, length, heads * head size], not {}", kernel, head_size,
          shape);
  use.check_same_shape(y, x);
  const int64_t rotated = angles.shape().columns();
  const bool has_positions = angles.shape() == Shape{shape[1], rotated} || angles.shape() == shape.with(2, rotated);
  use.check_fit(has_positions, x, {"angles", angles}, "there must be angles for each position of the first");
  require(rotated > 0 && rotated % 2 == 0 && rotated <= head_size,
          "{} needs an even number of cosines and sines, from 2 to the head size of {}, not {}", kernel, head_size,
          rotated);
  const call::Rotate arguments{.y = use.out(y, x.tensor.dtype()),
                               .x = use.in(x),
                               .angles = use.array<float>({"angles", angles}, angles.numel()),
                               .positions = angles.shape().rows(),
                               .tokens = shape.rows(),
                               .heads = shape[2] / head_size,
                               .head_size = head_size,
                               .pairs = rotated / 2,
                               .direction = direction};
  if (shape.numel() == 0) return;
  if (rotated < head_size) copy(on, y.tensor, x.tensor);
  use.launch(arguments);
}

}  // namespace

void rope(Executor on, const Tensor& y, const Tensor& x, const Tensor& angles, int64_t head_size) {
  rotate_heads(on, "rope", {"y", y}, {"x", x}, angles, head_size, 1);
}

void rope_backward(Executor on, const Tensor& dx, const Tensor& dy, const Tensor& angles, int64_t head_size) {
  rotate_heads(on, "rope_backward", {"dx", dx}, {"dy", dy}, angles, head_size, -1);
}

}  // namespace fsdp::kernels
