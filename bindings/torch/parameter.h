#pragma once

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// A sharded parameter, as its module sees it. Its storage lasts, and is pointed at each new gather, so the views that
/// autograd has saved are valid again.
///
/// While the job has a gradient for it, its grad() is a token: a tensor of the right shape that cannot be read. So code
/// that would silently skip an undefined gradient fails, and a zero_grad() that resets the token is noticed.
class Parameter {
 public:
  /// Takes the values out of the `handles`, of which there are several if they were tied by set_data.
  Parameter(Unit& unit, int32_t id, std::string name, std::vector<Tensor> handles);
  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;
  ~Parameter();

  /// Returns the parameter that a tensor is, or is a view of, or else null.
  static Parameter* of(const Tensor& tensor);

  Unit& unit() const { return unit_; }
  int32_t id() const { return id_; }
  const std::string& name() const { return name_; }
  /// Says that it was used while it had no memory.
  const std::string& complaint() const { return complaint_; }

  /// These give it the memory of its unit's gather, and take that away.
  void bind() { point(sharded_); }
  void unbind() { clear(sharded_); }

  /// These make it a whole fp32 tensor, and a sharded one again.
  void summon();
  void unsummon();
  bool summoned() const { return summoned_.defined(); }
  /// Returns the summoned memory, into which it has copied any tensor that was put in its place, as by torch::load.
  const Tensor& collect_edits() const;

  void require_not_replaced() const;
  /// Tells the job if requires_grad has changed.
  void follow_requires_grad();

  /// Moves the gradient that autograd has accumulated to the job, and leaves the token.
  void hand_over_gradient();
  bool has_gradient() const { return has_gradient_; }
  /// Returns whether the token has been reset since the last call.
  bool notice_zero_grad();
  void forget_gradient();

 private:
  void point(const Tensor& view);
  void clear(const Tensor& view);
  void before_accumulating(Tensor& handle) const;

  Unit& unit_;
  int32_t id_;
  std::string name_, complaint_;
  std::vector<Tensor> handles_;
  std::vector<unsigned> hooks_;  // Each handle has one.
  Tensor sharded_, summoned_, token_;
  bool trainable_;
  bool has_gradient_ = false;
};

}  // namespace fsdp::libtorch::detail
