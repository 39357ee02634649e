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

  /// A floating variable's elements, or a scalar's one. They wait for the device.
  std::vector<float> to_vector() const;
  float item() const;

  /// Adds the gradients of `factor` times this scalar to the parameters and leaves, and frees the graph.
  void backward(float factor = 1) const;

 private:
  friend struct VariableAccess;

  Context* context_ = nullptr;
  std::shared_ptr<const Tensor> value_;
  std::shared_ptr<Node> node_;
};

}  // namespace fsdp::nn
