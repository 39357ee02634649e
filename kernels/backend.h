#pragma once

#include "runtime/device.h"

namespace fsdp {

namespace kernels::call {
class Any;
}

/// A device and its kernels.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual Device& device() = 0;
  /// Enqueues one kernel. A kernel that takes workspace runs on the compute stream only.
  virtual void launch(Stream& stream, const kernels::call::Any& call) = 0;
};

/// Where a kernel runs. A back end alone stands for its compute stream.
struct Executor {
  Executor(Backend& owner) : Executor(owner, owner.device().compute()) {}  // NOLINT(google-explicit-constructor)
  Executor(Backend& owner, Stream& queue) : backend(owner), stream(queue) {}

  Backend& backend;
  Stream& stream;
};

}  // namespace fsdp
