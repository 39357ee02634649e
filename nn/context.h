#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "fsdp/nn/modes.h"
#include "kernels/kernels.h"
#include "nn/activation_allocator.h"
#include "nn/writable.h"

namespace fsdp::nn {

/// A part of forward, such as one call of a sharded module, that backward must announce when it comes through.
/// Scopes nest, and backward enters and leaves each once.
class Scope {
 public:
  explicit Scope(std::shared_ptr<Scope> outer) : outer_(std::move(outer)) {}
  virtual ~Scope() = default;

  const std::shared_ptr<Scope>& outer() const { return outer_; }

  virtual void enter_backward() = 0;
  virtual void leave_backward() = 0;
  /// In place of leave_backward(), when backward is being unwound by an exception.
  virtual void abandon_backward() noexcept = 0;

 private:
  std::shared_ptr<Scope> outer_;
};

/// All that decides what an operation does, beside its arguments. Recomputation puts it back.
struct Mode {
  bool grad_enabled = true;
  bool adapters_enabled = true;
  std::optional<DType> autocast;
  uint64_t dropout_key = 0;
  uint64_t masks_drawn = 0;
  int64_t first_sample = 0;
  std::optional<int64_t> samples;
};

class ParkedTensors;
class Variable;

/// Sees each input of each differentiable operation, and may throw. See custom_op.
using InputCheck = std::function<void(const Variable& input)>;

/// What other frameworks keep in globals: the device, the gradient mode and the random state. Every variable points to
/// its context, which must outlive it. One thread at a time may use a context.
class Context {
 public:
  explicit Context(Backend& backend) : backend_(backend), allocator_(backend.device()) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  Backend& backend() const { return backend_; }
  Device& device() const { return backend_.device(); }

  /// Memory for an activation. Recomputation can refill it, provided that the operation which takes it writes it
  /// before any other runs, and that nothing writes it again in forward.
  Tensor empty(const Shape& shape, DType dtype) { return allocator_.allocate(shape, dtype); }
  ActivationAllocator& allocator() { return allocator_; }

  Loans& loans() { return loans_; }
  InputCheck& input_check() { return input_check_; }

  Mode& mode() { return mode_; }
  bool grad_enabled() const { return mode_.grad_enabled; }
  std::optional<DType> autocast() const { return mode_.autocast; }

  /// See JobContext::seed_dropout.
  void seed_dropout(uint64_t key, int64_t first_sample, std::optional<int64_t> samples = {});
  /// Returns the mask for the next use of dropout, on a tensor whose dimension 0 has `extent` slices of so many rows.
  kernels::DropoutMask next_mask(float probability, int64_t extent, int64_t rows_per_slice);

  /// The innermost scope that forward is in, or null.
  const std::shared_ptr<Scope>& scope() const { return scope_; }

  /// Numbers operations in the order in which forward runs them.
  uint64_t next_operation() { return ++operations_; }

  /// How a collective for `what` is named.
  virtual std::string label(std::string_view what) const { return std::string(what); }

  /// Called when forward leaves its outermost scope, and when a backward pass is complete.
  virtual void finish_forward() noexcept {}
  virtual void finish_backward() {}

 private:
  friend class InScope;
  friend class ParkedTensors;

  Backend& backend_;
  ActivationAllocator allocator_;
  Loans loans_;
  InputCheck input_check_;
  Mode mode_;
  std::shared_ptr<Scope> scope_;
  uint64_t operations_ = 0;
  std::unique_ptr<Stream> parking_stream_;
  std::weak_ptr<ParkedTensors> last_parked_;
};

/// While it lives, forward is in `scope`, whose outer one must be the present one.
class InScope {
 public:
  InScope(Context& context, std::shared_ptr<Scope> scope) : context_(context) { context.scope_ = std::move(scope); }
  InScope(const InScope&) = delete;
  InScope& operator=(const InScope&) = delete;
  ~InScope();

 private:
  Context& context_;
};

}  // namespace fsdp::nn
