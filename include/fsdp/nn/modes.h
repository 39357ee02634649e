#pragma once

#include <optional>

#include "fsdp/core/dtype.h"
#include "fsdp/core/internal.h"

namespace fsdp::nn {

/// While it lives, operations record nothing and keep no activations.
class NoGrad {
 public:
  explicit NoGrad(Context& context);
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  Context& context_;
  bool before_;
};

/// While it lives, matmuls, convolutions and attention run in `dtype`, and norms, sums and losses in fp32,
/// whatever their operands are. Batch norm returns the dtype that it is given. No dtype switches it off.
class Autocast {
 public:
  Autocast(Context& context, std::optional<DType> dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  Context& context_;
  std::optional<DType> before_;
};

}  // namespace fsdp::nn
