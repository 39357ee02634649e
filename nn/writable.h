// Which tensors Variable::assign may write. Operations keep their inputs for backward without copying them, and a
// gathered parameter is thrown away after its use. So a write in place is safe only where the library asks for one.
#pragma once

#include <memory>
#include <vector>

#include "runtime/tensor.h"

namespace fsdp::nn {

class Context;

/// Lends a tensor to the user's code. While this or a copy of it lives, Variable::assign may write to any part of it.
class Writable {
 public:
  Writable(Context& context, Tensor tensor);

 private:
  std::shared_ptr<const Tensor> loan_;
};

/// A context's record of its Writables.
class Loans {
 public:
  void add(const std::shared_ptr<const Tensor>& loan);

  /// An operation holds this until its backward has run, since it may have kept a lent tensor. It is null if nothing
  /// is lent.
  std::shared_ptr<const void> graph_token();

  /// Throws unless `target` lies in a lent tensor, and no graph may be keeping that.
  void check_writable(const Tensor& target) const;

 private:
  bool any_lent();

  std::vector<std::weak_ptr<const Tensor>> loans_;
  std::weak_ptr<const void> graph_token_;
};

}  // namespace fsdp::nn
