#pragma once

#include <memory>
#include <span>
#include <vector>

#include "fsdp/core/dtype.h"
#include "fsdp/core/internal.h"
#include "fsdp/core/shape.h"

namespace fsdp::nn {

/// A dense tensor on its context's device, and the operation that made it if a gradient is needed. A cheap handle.
class Variable {
 public:
  /// Undefined: stands for an optional argument that is left out.
  Variable() = default;
  /// Constants, copied from the host.
  Variable(Context& context, std::span<const float> values, const Shape& shape);
  Variable(Context& context, std::span<const int32_t> values, const Shape& shape);

  /// A variable with these values that collects its gradient in grad().
  static Variable leaf(const Variable& values);

  bool defined() const { return context_ != nullptr; }
  Context& context() const;
  const Shape& shape() const;
  DType dtype() const;

  bool requires_grad() const { return node_ != nullptr; }
  /// A leaf's gradient, or undefined.
  Variable grad() const;

  /// These read the elements, converted as by cast(), or a scalar's only one. They wait for the device.
  std::vector<float> to_vector() const;
  std::vector<int32_t> to_int_vector() const;
  float item() const;

  /// Overwrites the elements in place and outside any graph, broadcasting and casting `values`. Only the variables of
  /// summon_full_params allow it, and their reshapes and slices of dimension 0, while they are summoned.
  void assign(const Variable& values) const;
  void assign(double value) const;

  /// Adds the gradients of `factor` times this scalar to the parameters and leaves, and frees the graph.
  void backward(float factor = 1) const;

 private:
  friend struct VariableAccess;

  Context* context_ = nullptr;
  std::shared_ptr<const Tensor> value_;
  std::shared_ptr<Node> node_;
};

}  // namespace fsdp::nn
