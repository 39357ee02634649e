// Operations of your own, as with torch.autograd.Function:
//
//     nn::Variable round_through(const nn::Variable& x) {
//       return nn::custom_op("round_through", {x}, [&] { return nn::round(x); },
//                            [](const nn::Variable& dy) { return std::vector{dy}; });
//     }
//
// Each of the two functions may compose other operations, or run a kernel of yours with launch().
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "fsdp/nn/variable.h"

namespace fsdp::nn {

using Variables = std::vector<Variable>;

/// Returns the result of `forward`, which runs at once and records no graph. `inputs` lists the variables and
/// parameters that the result has a gradient for.
///
/// `backward` gets the gradient of the result, and returns one for each input, with that input's shape. It may leave a
/// gradient undefined, and need not compute those of inputs whose requires_grad() is false. It runs under forward's
/// Autocast, with sharded parameters gathered and checkpointed activations recomputed. It outlives this call, so it
/// must capture by value, and what it captures stays in memory until it has run.
Variable custom_op(const std::string& name, const Variables& inputs, const std::function<Variable()>& forward,
                   std::function<Variables(const Variable& dy)> backward);

/// The same, for a backward that needs what forward computed: it gets the variables that forward put in `saved`.
Variable custom_op(const std::string& name, const Variables& inputs,
                   const std::function<Variable(Variables& saved)>& forward,
                   std::function<Variables(const Variable& dy, const Variables& saved)> backward);

/// What a kernel reads and writes. A dry run plans memory and time from this alone.
struct Kernel {
  struct Output {
    Shape shape;
    DType dtype = DType::kFloat32;
  };

  std::string name{};             // Traces and errors show it.
  Variables inputs{};             // At least one must be defined.
  std::vector<Output> outputs{};  // For scratch memory, add an output and ignore it.
  double flops = 0;               // Count only those of matmuls.
};

/// The memory of a kernel's inputs and outputs: dense, row-major, and on a GPU not for the host to touch. The addresses
/// hold for this launch only.
class KernelArguments {
 public:
  /// T is float, int32_t or bool, or for another dtype any type of its size. An undefined input is empty.
  template <class T>
  std::span<const T> input(size_t index) const {
    return view<const T>(false, index);
  }
  /// An output is uninitialised, so the kernel must write all of it.
  template <class T>
  std::span<T> output(size_t index) const {
    return view<T>(true, index);
  }

  bool on_gpu() const;
  /// The cudaStream_t to launch on, whose GPU is the current device. It is null on the CPU.
  void* stream() const;

 private:
  friend Variables launch(const Kernel& kernel, const std::function<void(const KernelArguments&)>& body);
  KernelArguments(Context& context, const Kernel& kernel, const Variables& outputs)
      : context_(context), kernel_(kernel), outputs_(outputs) {}

  template <class T>
  std::span<T> view(bool output, size_t index) const {
    std::optional<DType> dtype;
    if constexpr (std::is_same_v<const T, const float>) dtype = DType::kFloat32;
    if constexpr (std::is_same_v<const T, const int32_t>) dtype = DType::kInt32;
    if constexpr (std::is_same_v<const T, const bool>) dtype = DType::kBool;
    const std::span<std::byte> memory = bytes(output, index, sizeof(T), dtype);
    return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
  }
  std::span<std::byte> bytes(bool output, size_t index, int64_t element_bytes, std::optional<DType> dtype) const;

  Context& context_;
  const Kernel& kernel_;
  const Variables& outputs_;
};

/// Allocates the kernel's outputs, calls `body` to compute them, and returns them. On the CPU, `body` does the work; on
/// a GPU it enqueues the work and need not wait. It must not call other operations. It is skipped in a dry run, which
/// has no data, and when all outputs are empty. The outputs have no gradient until custom_op gives them one.
Variables launch(const Kernel& kernel, const std::function<void(const KernelArguments&)>& body);

}  // namespace fsdp::nn
