// What the operations' front ends share: checking a call's tensors and resolving them to addresses.
#pragma once

#include <string_view>

#include "kernels/any_call.h"
#include "kernels/operation.h"

namespace fsdp::kernels {

/// One call in the making. Every error starts with the kernel's name, and nothing is formatted until there is one.
class Operands {
 public:
  /// A tensor, with the name that it has in the front end's header.
  struct Named {
    std::string_view name;
    const Tensor& tensor;
  };

  Operands(std::string_view kernel, Executor on) : kernel_(kernel), on_(on), space_(on.backend.device().space()) {}

  /// These resolve a tensor of fp32, bf16 or fp16, or else of exactly `dtype`.
  call::In in(Named operand) const;
  call::In in(Named operand, DType dtype) const;
  call::Out out(Named operand, Write write = Write::kOverwrite) const;
  call::Out out(Named operand, DType dtype, Write write = Write::kOverwrite) const;
  /// Resolves an output of `dtype` or fp32.
  call::Out wide_out(Named operand, DType dtype, Write write) const;

  template <class T>
  T* array(Named operand, int64_t numel) const {
    check_dtype(operand, dtype_of<T>());
    check_numel(operand, numel);
    return static_cast<T*>(address(operand));
  }
  /// Returns an fp32 scalar, or null for an undefined tensor.
  const float* optional_scalar(Named operand) const {
    return operand.tensor.defined() ? array<float>(operand, 1) : nullptr;
  }
  /// Returns the address of a tensor of any dtype, or null if it has no elements.
  void* address(Named operand) const;

  /// Fails with both shapes and the `rule` that they break.
  void check_fit(bool fits, Named a, Named b, std::string_view rule) const {
    if (!fits) fail_to_fit(a, b, rule);
  }
  void check_same_shape(Named a, Named b) const {
    check_fit(a.tensor.shape() == b.tensor.shape(), a, b, "their shapes must be equal");
  }
  void check_same_numel(Named a, Named b) const {
    check_fit(a.tensor.numel() == b.tensor.numel(), a, b, "they must have as many elements");
  }
  void check_row(Named row, Named matrix) const {
    check_fit(row.tensor.numel() == matrix.tensor.shape().columns(), row, matrix,
              "the first must have an element for each column of the second");
  }
  /// Returns how many times `end` fits, given that its shape is the end of the shape of `whole`.
  int64_t repeats(Named whole, Named end) const;
  void check_mask(const DropoutMask& mask) const;

  template <class Call>
  void launch(const Call& arguments) const {
    launch_any(call::Any(arguments));
  }
  /// Writes a sum over nothing.
  void clear(const call::Out& y, int64_t numel) const;

 private:
  void launch_any(const call::Any& call) const;
  void check_defined(Named operand) const;
  void check_dtype(Named operand, DType dtype) const;
  void check_numel(Named operand, int64_t numel) const;
  [[noreturn]] void fail_to_fit(Named a, Named b, std::string_view rule) const;

  std::string_view kernel_;
  Executor on_;
  Space space_;
  mutable int64_t bytes_ = 0;  // It counts the tensors that were resolved since the last launch.
};

}  // namespace fsdp::kernels
