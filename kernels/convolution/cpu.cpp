#include "kernels/convolution/cpu.h"

#include <algorithm>
#include <optional>

#include "kernels/convolution/cpu_unfolded.h"
#include "kernels/cpu/onednn_scope.h"
#include "kernels/elementwise/calls.h"
#include "kernels/workspace.h"

namespace fsdp::kernels::cpu {
namespace {

/// Returns whether the operand `input`, which is null if it is the result, needs a copy in fp32.
bool widened(const call::In& input, const call::Out& result) {
  return input.data != nullptr ? input.dtype != DType::kFloat32 : result.dtype != DType::kFloat32 || result.add;
}

/// One of a convolution's three tensors in fp32: itself if it can be, or else workspace.
class WideOperand {
 public:
  /// It is `result` if `input` is null.
  WideOperand(const Context& context, const call::In& input, const call::Out& result, int64_t numel)
      : context_(context), numel_(numel) {
    const bool written = input.data == nullptr;
    if (!widened(input, result)) {
      data_ = written ? result.data : const_cast<void*>(input.data);
      return;
    }
    data_ = copy_.emplace(context.device, numel).data();
    if (written) {
      result_ = result;
    } else {
      convert({data_}, input);
    }
  }

  void* data() const { return data_; }
  void write_back() const {
    if (result_.data != nullptr) convert(result_, {data_});
  }

 private:
  void convert(const call::Out& to, const call::In& from) const { context_.run(call::Scale{to, from, numel_, 1}); }

  const Context& context_;
  int64_t numel_;
  std::optional<Scratch<float>> copy_;
  void* data_ = nullptr;
  call::Out result_;
};

}  // namespace

const ConvolutionPlan& ConvolutionPlans::find(const call::ConvolutionShape& shape, call::Convolution::Pass pass,
                                              const Context& context) {
  const std::tuple key(shape, pass);
  if (const auto found = plans_.find(key); found != plans_.end()) return *found->second;
  constexpr size_t kMaxPlans = 4096;  // Images of ever new sizes must not fill the memory.
  if (plans_.size() == kMaxPlans) plans_.clear();
  const OneDnnScope scope(context.threads);
  std::unique_ptr<ConvolutionPlan> plan = try_unfolded_plan(shape, pass, context);
  return *plans_.emplace(key, plan ? std::move(plan) : plan_convolution(shape, pass)).first->second;
}

int64_t convolution_workspace_bytes(const Context& context, const call::Convolution& call) {
  const auto copy = [&](const call::In& operand, int64_t numel) {
    return widened(operand, call.result) ? numel * size_of(DType::kFloat32) : 0;
  };
  const auto plan_bytes = [&](int64_t images) {
    call::ConvolutionShape shape = call.shape;
    shape.batch = images;
    const ConvolutionPlan& plan = context.convolutions->find(shape, call.pass, context);
    return in_blocks({plan.workspace_bytes(), plan.nested_workspace_bytes()});
  };
  int64_t bytes = plan_bytes(call.shape.batch);
  // A shorter batch may be unfolded where this one is not, and a plan for the longest batch must hold for it too.
  if (const int64_t shorter = most_unfolded_images(call.shape); shorter > 0 && shorter < call.shape.batch) {
    bytes = std::max(bytes, plan_bytes(shorter));
  }
  return in_blocks({copy(call.x, call.shape.x_numel()), copy(call.weight, call.shape.weight_numel()),
                    copy(call.y, call.shape.y_numel()), bytes});
}

void convolve(const Context& context, const call::Convolution& call) {
  const OneDnnScope scope(context.threads);
  const ConvolutionPlan& plan = context.convolutions->find(call.shape, call.pass, context);
  const WideOperand x(context, call.x, call.result, call.shape.x_numel());
  const WideOperand weight(context, call.weight, call.result, call.shape.weight_numel());
  const WideOperand y(context, call.y, call.result, call.shape.y_numel());
  const Scratch<std::byte> workspace(context.device, plan.workspace_bytes());
  plan.run(context, x.data(), weight.data(), y.data(), workspace.data());
  for (const WideOperand* operand : {&x, &weight, &y}) operand->write_back();
}

}  // namespace fsdp::kernels::cpu
