// Convolution by cuDNN's own calls, which unlike its graphs need no cudnn-frontend.
#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/convolution/cuda_convolver.h"
#include "kernels/convolution/workspace.h"
#include "kernels/cuda/cudnn_handle.h"
#include "runtime/dtype_cases.h"

namespace fsdp::kernels::cuda {
namespace {

using Pass = call::Convolution::Pass;

// The passes' calls are alike: each takes two operands and gives a result. Their algorithms are the plain sums of
// products, without atomics. Winograd's and the FFT are left out because they round far more.

struct Forward {
  using Suggestion = cudnnConvolutionFwdAlgoPerf_t;
  static constexpr auto suggest = cudnnGetConvolutionForwardAlgorithm_v7;
  static constexpr auto measure_workspace = cudnnGetConvolutionForwardWorkspaceSize;
  static constexpr auto execute = cudnnConvolutionForward;
  static constexpr std::array kAlgorithms{CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
                                          CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM};
};

struct BackwardInput {
  using Suggestion = cudnnConvolutionBwdDataAlgoPerf_t;
  static constexpr auto suggest = cudnnGetConvolutionBackwardDataAlgorithm_v7;
  static constexpr auto measure_workspace = cudnnGetConvolutionBackwardDataWorkspaceSize;
  static constexpr auto execute = cudnnConvolutionBackwardData;
  static constexpr std::array kAlgorithms{CUDNN_CONVOLUTION_BWD_DATA_ALGO_1};
};

struct BackwardWeight {
  using Suggestion = cudnnConvolutionBwdFilterAlgoPerf_t;
  static constexpr auto suggest = cudnnGetConvolutionBackwardFilterAlgorithm_v7;
  static constexpr auto measure_workspace = cudnnGetConvolutionBackwardFilterWorkspaceSize;
  static constexpr auto execute = cudnnConvolutionBackwardFilter;
  static constexpr std::array kAlgorithms{CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1};
};

template <class Descriptor>
using Owned = std::unique_ptr<std::remove_pointer_t<Descriptor>, cudnnStatus_t (*)(Descriptor)>;

template <class Descriptor>
Owned<Descriptor> create(cudnnStatus_t (*make)(Descriptor*), cudnnStatus_t (*destroy)(Descriptor)) {
  Descriptor descriptor = nullptr;
  check(make(&descriptor), "creating a cuDNN descriptor");
  return {descriptor, destroy};
}

cudnnDataType_t to_cudnn(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return CUDNN_DATA_FLOAT;
    case DType::kBFloat16: return CUDNN_DATA_BFLOAT16;
    case DType::kFloat16:
      return CUDNN_DATA_HALF;
    FSDP_CASE_NOT_COMPUTE_TYPES:
      break;
  }
  refuse_dtype("a convolution on a GPU", dtype);
}

int narrow(int64_t value) {
  require(std::in_range<int>(value), "convolution: cuDNN takes no stride, padding or dilation as large as {}", value);
  return static_cast<int>(value);
}

Owned<cudnnTensorDescriptor_t> describe_images(DType dtype, int64_t batch, int64_t height, int64_t width,
                                               int64_t channels) {
  auto images = create(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  check(cudnnSetTensor4dDescriptor(images.get(), CUDNN_TENSOR_NHWC, to_cudnn(dtype), narrow(batch), narrow(channels),
                                   narrow(height), narrow(width)),
        "cudnnSetTensor4dDescriptor");
  return images;
}

Owned<cudnnFilterDescriptor_t> describe_weight(DType dtype, const call::ConvolutionShape& shape) {
  auto weight = create(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  check(cudnnSetFilter4dDescriptor(weight.get(), to_cudnn(dtype), CUDNN_TENSOR_NHWC, narrow(shape.out_channels),
                                   narrow(shape.in_channels / shape.groups), narrow(shape.down.taps),
                                   narrow(shape.across.taps)),
        "cudnnSetFilter4dDescriptor");
  return weight;
}

Owned<cudnnConvolutionDescriptor_t> describe_sliding(DType dtype, const call::ConvolutionShape& shape) {
  const call::Axis& down = shape.down;
  const call::Axis& across = shape.across;
  auto sliding = create(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  check(cudnnSetConvolution2dDescriptor(sliding.get(), narrow(down.padding), narrow(across.padding),
                                        narrow(down.stride), narrow(across.stride), narrow(down.dilation),
                                        narrow(across.dilation), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT),
        "cudnnSetConvolution2dDescriptor");
  check(cudnnSetConvolutionGroupCount(sliding.get(), narrow(shape.groups)), "cudnnSetConvolutionGroupCount");
  // Every other setting lets fp32 be rounded to TF32.
  check(cudnnSetConvolutionMathType(sliding.get(), dtype == DType::kFloat32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH),
        "cudnnSetConvolutionMathType");
  return sliding;
}

struct Plan {
  Owned<cudnnTensorDescriptor_t> x, y;
  Owned<cudnnFilterDescriptor_t> weight;
  Owned<cudnnConvolutionDescriptor_t> sliding;
  int algorithm = 0;
  size_t workspace_bytes = 0;
};

/// Calls `body(calls, first operand's descriptor, its address, second's descriptor, its address, result's descriptor)`.
template <class Body>
auto with_pass(const Plan& plan, const call::Convolution& c, const Body& body) {
  if (c.pass == Pass::kForward) {
    return body(Forward{}, plan.x.get(), c.x.data, plan.weight.get(), c.weight.data, plan.y.get());
  }
  if (c.pass == Pass::kBackwardInput) {
    return body(BackwardInput{}, plan.weight.get(), c.weight.data, plan.y.get(), c.y.data, plan.x.get());
  }
  return body(BackwardWeight{}, plan.x.get(), c.x.data, plan.y.get(), c.y.data, plan.weight.get());
}

/// Takes the first that will do of the heuristic's suggestions, and then of those that it left out. One that needs more
/// workspace than its allowance does only if all do. Returns whether there was one.
bool choose_algorithm(cudnnHandle_t handle, Plan& plan, const call::Convolution& c) {
  return with_pass(plan, c, [&]<class Calls>(Calls, auto a, const void*, auto b, const void*, auto result) {
    constexpr int kMaxSuggestions = 16;  // Every algorithm, with tensor cores and without.
    std::array<typename Calls::Suggestion, kMaxSuggestions> suggestions{};
    int found = 0;
    check(Calls::suggest(handle, a, b, plan.sliding.get(), result, kMaxSuggestions, &found, suggestions.data()),
          "asking cuDNN for a convolution's algorithms");
    std::vector<typename decltype(Calls::kAlgorithms)::value_type> candidates;
    for (const auto& suggestion : std::span(suggestions).first(found)) {
      const bool plain = std::ranges::count(Calls::kAlgorithms, suggestion.algo) > 0;
      if (plain && suggestion.status == CUDNN_STATUS_SUCCESS) candidates.push_back(suggestion.algo);
    }
    candidates.insert(candidates.end(), Calls::kAlgorithms.begin(), Calls::kAlgorithms.end());
    const auto allowance = static_cast<size_t>(cudnn_workspace_bytes(c.shape, c.result.dtype));
    bool chosen = false;
    for (const auto algorithm : candidates) {
      size_t bytes = 0;  // A suggestion's own figure may be for another math type than ours.
      const auto status = Calls::measure_workspace(handle, a, b, plan.sliding.get(), result, algorithm, &bytes);
      if (status != CUDNN_STATUS_SUCCESS || (chosen && bytes >= plan.workspace_bytes)) continue;
      plan.algorithm = algorithm;
      plan.workspace_bytes = bytes;
      chosen = true;
      if (bytes <= allowance) break;
    }
    return chosen;
  });
}

Plan make_plan(cudnnHandle_t handle, const call::Convolution& c) {
  const auto& [batch, in_channels, out_channels, groups, down, across] = c.shape;
  const DType dtype = c.result.dtype;
  Plan plan{describe_images(dtype, batch, down.inputs, across.inputs, in_channels),
            describe_images(dtype, batch, down.outputs, across.outputs, out_channels), describe_weight(dtype, c.shape),
            describe_sliding(dtype, c.shape)};
  require(choose_algorithm(handle, plan, c),
          "cuDNN has no deterministic algorithm on this GPU for {} of a {} by {} convolution in {} group(s), on {} {} "
          "images of {} by {} by {}; try another precision or a smaller batch",
          c.pass == Pass::kForward ? "the result" : "a gradient", down.taps, across.taps, groups, batch, dtype,
          down.inputs, across.inputs, in_channels);
  return plan;
}

}  // namespace

struct Convolver::State {
  const Plan& plan_for(const call::Convolution& c) {
    const std::tuple key(c.shape, c.pass, c.result.dtype);
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    constexpr size_t kMaxPlans = 4096;  // Images of ever new sizes must not fill the memory.
    if (plans.size() == kMaxPlans) plans.clear();
    return plans.emplace(key, make_plan(handle.get(), c)).first->second;
  }

  CudnnHandle handle;
  std::map<std::tuple<call::ConvolutionShape, Pass, DType>, Plan> plans;
};

Convolver::Convolver() : state_(std::make_unique<State>()) {}

Convolver::~Convolver() = default;

void Convolver::convolve(const Queue& queue, const call::Convolution& c) {
  const Plan& plan = state_->plan_for(c);
  const Block workspace = queue.scratch(static_cast<int64_t>(plan.workspace_bytes));
  const float alpha = 1;
  const float beta = c.result.add ? 1 : 0;
  const auto execute = [&]<class Calls>(Calls, auto a, const void* a_data, auto b, const void* b_data, auto result) {
    const auto algorithm = static_cast<decltype(Calls::Suggestion::algo)>(plan.algorithm);
    return Calls::execute(state_->handle.on(queue), &alpha, a, a_data, b, b_data, plan.sliding.get(), algorithm,
                          workspace.data(), plan.workspace_bytes, &beta, result, c.result.data);
  };
  check(with_pass(plan, c, execute), "cuDNN's convolution");
}

}  // namespace fsdp::kernels::cuda
