#include "kernels/attention/attention.h"

#include "kernels/attention/calls.h"
#include "kernels/operands.h"

namespace fsdp::kernels {
namespace {

call::AttentionShape attention_shape(const Operands& use, const Tensor& y, const Tensor& log_sum_exp,
                                     const Tensor& qkv) {
  const Shape& out = y.shape();
  const int64_t heads = log_sum_exp.shape().dims() == 3 ? log_sum_exp.shape()[1] : 0;
  use.check_fit(
      out.dims() == 3 && heads > 0 && log_sum_exp.shape() == Shape{out[0], heads, out[1]} && out[2] % heads == 0,
      {"log_sum_exp", log_sum_exp}, {"y", y}, "they must be [B, H, T] and [B, T, H * D], with H > 0");
  const int64_t size = out[2] / heads;
  const int64_t groups = size > 0 ? (qkv.shape().columns() - out[2]) / (2 * size) : heads;
  use.check_fit(groups > 0 && heads % groups == 0 && qkv.shape() == out.with(2, (heads + 2 * groups) * size),
                {"qkv", qkv}, {"y", y}, "they must be [B, T, (H + 2 * G) * D] and [B, T, H * D], where G divides H");
  return {out[0], out[1], heads, size, heads / groups};
}

}  // namespace

void attention(Executor on, const Tensor& y, const Tensor& log_sum_exp, const Tensor& qkv, const DropoutMask& mask) {
  const Operands use("attention", on);
  const call::Attention arguments{.y = use.out({"y", y}, qkv.dtype()),
                                  .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
                                  .qkv = use.in({"qkv", qkv}),
                                  .shape = attention_shape(use, y, log_sum_exp, qkv),
                                  .mask = mask};
  use.check_mask(mask);
  if (y.numel() == 0) return use.clear({arguments.log_sum_exp}, log_sum_exp.numel());
  use.launch(arguments);
}

void attention_backward(Executor on, const Tensor& dqkv, const Tensor& dy, const Tensor& y, const Tensor& log_sum_exp,
                        const Tensor& qkv, const DropoutMask& mask) {
  const Operands use("attention_backward", on);
  const call::AttentionBackward arguments{
      .dqkv = use.out({"dqkv", dqkv}, qkv.dtype()),
      .dy = use.in({"dy", dy}, qkv.dtype()),
      .y = use.in({"y", y}, qkv.dtype()),
      .qkv = use.in({"qkv", qkv}),
      .log_sum_exp = use.array<float>({"log_sum_exp", log_sum_exp}, log_sum_exp.numel()),
      .shape = attention_shape(use, y, log_sum_exp, qkv),
      .mask = mask};
  use.check_same_shape({"dqkv", dqkv}, {"qkv", qkv});
  use.check_same_shape({"dy", dy}, {"y", y});
  use.check_mask(mask);
  if (y.numel() > 0) use.launch(arguments);
}

}  // namespace fsdp::kernels
