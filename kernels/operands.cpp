#include "kernels/operands.h"

#include <algorithm>
#include <utility>

#include "kernels/elementwise/calls.h"
#include "runtime/check.h"

namespace fsdp::kernels {
namespace {

std::string_view describe(Space space) { return space == Space::kHost ? "host" : "device"; }

}  // namespace

call::In Operands::in(Named operand) const {
  const DType dtype = operand.tensor.dtype();
  require(is_compute_type(dtype), "{}: {} must be fp32, bf16 or fp16, not {}", kernel_, operand.name, dtype);
  return {address(operand), dtype};
}

call::In Operands::in(Named operand, DType dtype) const {
  check_dtype(operand, dtype);
  return in(operand);
}

call::Out Operands::out(Named operand, Write write) const {
  const call::In resolved = in(operand);
  return {const_cast<void*>(resolved.data), resolved.dtype, write == Write::kAdd};
}

call::Out Operands::out(Named operand, DType dtype, Write write) const {
  check_dtype(operand, dtype);
  return out(operand, write);
}

call::Out Operands::wide_out(Named operand, DType dtype, Write write) const {
  return out(operand, operand.tensor.dtype() == DType::kFloat32 ? DType::kFloat32 : dtype, write);
}

void* Operands::address(Named operand) const {
  check_defined(operand);
  if (operand.tensor.numel() == 0) return nullptr;
  const Space space = operand.tensor.space();
  if (space != space_) {
    fail("{}: {} is in {} memory, but this back end computes in {} memory", kernel_, operand.name, describe(space),
         describe(space_));
  }
  bytes_ += operand.tensor.bytes();
  return operand.tensor.data();
}

void Operands::launch_any(const call::Any& call) const {
  Timeline& timeline = on_.backend.device().timeline();
  if (!timeline.recording()) return on_.backend.launch(on_.stream, call);
  const Span span(timeline, on_.stream, call.name(), call.work(std::exchange(bytes_, 0)));
  on_.backend.launch(on_.stream, call);
}

void Operands::clear(const call::Out& y, int64_t numel) const {
  if (y.data != nullptr && !y.add) launch(call::Zero{y.data, numel * size_of(y.dtype)});
}

int64_t Operands::repeats(Named whole, Named end) const {
  const auto all = whole.tensor.shape().extents();
  const auto last = end.tensor.shape().extents();
  check_fit(last.size() <= all.size() && std::ranges::equal(all.last(last.size()), last), whole, end,
            "the second shape must be the end of the first");
  int64_t count = 1;
  for (const int64_t extent : all.first(all.size() - last.size())) count *= extent;
  return count;
}

void Operands::check_mask(const DropoutMask& mask) const {
  require(mask.probability >= 0 && mask.probability < 1, "{}: the dropout probability must be in [0, 1), not {}",
          kernel_, mask.probability);
}

void Operands::check_defined(Named operand) const {
  require(operand.tensor.defined(), "{}: {} is undefined", kernel_, operand.name);
}

void Operands::check_dtype(Named operand, DType dtype) const {
  check_defined(operand);
  require(operand.tensor.dtype() == dtype, "{}: {} must be {}, not {}", kernel_, operand.name, dtype,
          operand.tensor.dtype());
}

void Operands::check_numel(Named operand, int64_t numel) const {
  require(operand.tensor.numel() == numel, "{}: {} must have {} element(s), but its shape is {}", kernel_, operand.name,
          numel, operand.tensor.shape());
}

void Operands::fail_to_fit(Named a, Named b, std::string_view rule) const {
  fail("{}: {} is {} and {} is {}, but {}", kernel_, a.name, a.tensor.shape(), b.name, b.tensor.shape(), rule);
}

}  // namespace fsdp::kernels
