// A sharded model and its units: what the adapter keeps beside the job.
#pragma once

#include <deque>

#include "buffers.h"
#include "parameter.h"

namespace fsdp::libtorch::detail {

class Model;

/// Parameters that are gathered together.
class Unit {
 public:
  Unit(Model& model, int32_t id, std::string name, const ShardOptions& options);
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;

  Model& model() const { return model_; }
  int32_t id() const { return id_; }
  const std::string& name() const { return name_; }
  const ShardOptions& options() const { return options_; }
  /// The dtype that it is gathered in.
  c10::ScalarType type() const { return to_torch(options_.precision.parameters); }

  /// Gathers are counted.
  void gather(fsdp_phase phase);
  /// A job that has failed refuses, and says why at its next call.
  void release() noexcept;
  bool gathered() const { return gathers_ > 0; }

  /// Changes when a step updates the unit.
  int64_t version() const;

  /// Backward is inside the unit from begin_backward() until either of the next two. The last end_backward() reduces
  /// it.
  void begin_backward();
  void end_backward();
  void abandon_backward() noexcept;
  bool in_backward() const { return backwards_ > 0; }
  /// Throws unless backward is inside the unit, where the gradient of `parameter` will be reduced.
  void require_backward(const std::string& parameter) const;

  std::deque<Parameter> parameters;
  /// These say whether it has been gathered for a call of its module, and for an operation outside any.
  bool called = false, bypassed = false;

 private:
  Model& model_;
  int32_t id_;
  std::string name_;
  ShardOptions options_;
  int gathers_ = 0;
  int backwards_ = 0;
};

/// The job and the model's Shardable modules own it together.
class Model final : public JobHooks, public std::enable_shared_from_this<Model> {
 public:
  Model(Job& job, c10::Device device) : job_(&job), device_(device) {}

  /// Throws if the job has ended.
  Job& job() const;
  c10::Device device() const { return device_; }
  /// The job calls this just before it ends.
  void leave_job() noexcept;

  /// Returns an owner of the unit, which keeps the whole model alive.
  std::shared_ptr<Unit> share(Unit& unit) { return {shared_from_this(), &unit}; }

  /// These surround a call of `module`. They do their work if no other call is open.
  void before_call(const torch::nn::Module& module);
  void after_call();
  bool in_backward() const { return backwards_ > 0; }
  /// Counts the backward passes that an exception has ended.
  int64_t failed_passes() const { return failed_passes_; }

  /// Makes the ranks agree on the buffers, if a call in training mode may have changed them. Collective.
  void settle_buffers();

  void before_using_state() override;
  void after_setting_state() override { buffers.copy_from_job(); }
  void before_using_gradients() override;
  void before_step() override;
  void after_zero_grad() override;
  void on_save(Notes& /*notes*/) override { settle_buffers(); }

  std::deque<Unit> units;
  Buffers buffers;
  /// Whether its calls need the kernels of kCallKey.
  bool intercepts = false;
  /// While any of its parameters are summoned, calls neither gather nor communicate.
  bool summoned = false;

 private:
  friend class Unit;

  void end_failed_pass();
  void require_known_tensors(const torch::nn::Module& module) const;
  void follow_parameters();
  void follow_zero_grad();

  Job* job_;
  c10::Device device_;
  int gathers_ = 0, backwards_ = 0;  // These are the sums over all units.
  bool pass_open_ = false;
  int64_t failed_passes_ = 0;
  bool buffers_may_differ_ = false;
};

}  // namespace fsdp::libtorch::detail
