#pragma once

#include <unordered_map>
#include <vector>

#include "fsdp/core/optimizer.h"
#include "sharding/clip.h"
#include "sharding/shard_array.h"

namespace fsdp {

struct UpdatedParameter;

struct ParameterGroup {
  UpdateRule rule;
  std::vector<ParameterId> parameters;
};

/// Updates this rank's shards of the master weights, and keeps state for those alone. As in PyTorch, a parameter
/// without a gradient on any rank is left as it is: no decay, no momentum, and no step counted.
class Optimizer {
 public:
  /// Make the optimizer after the last unit is added. It allocates its state and the gradient shards at once, so that a
  /// run that does not fit fails before its first step. A frozen parameter gets its state when it is first
  /// unfrozen. One that is in no group is never updated.
  Optimizer(Engine& engine, const std::vector<ParameterGroup>& groups);
  /// Puts all parameters in one group.
  Optimizer(Engine& engine, const UpdateRule& rule) : Optimizer(engine, {{rule, engine.parameters()}}) {}
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  /// Adds a group, before the first step. If the group is refused, nothing has changed.
  void add_group(const ParameterGroup& group);
  bool has_group(ParameterId id) const { return progress_.at(static_cast<size_t>(id)).group != kNoGroup; }
  /// Makes the state of a parameter that has been unfrozen, unless it has that already or is in no group.
  void make_state(ParameterId id);
  /// Makes the state of the frozen parameters for which a checkpoint `holds` some: they were unfrozen before its save.
  void make_state_for(const std::function<bool(const std::string& name)>& holds);
  /// Returns, once, one of those that is still frozen.
  std::optional<ParameterId> take_frozen_since_load();
  /// The rule of each group.
  const std::vector<UpdateRule>& rules() const { return rules_; }
  /// Describes each group's rule, state and size, for ranks to compare. With different settings, each rank would update
  /// its part of a parameter in its own way.
  std::string describe() const;

  /// Sets the learning rate of every group, or of one.
  void set_lr(double lr);
  void set_lr(size_t group, double lr);

  /// Both forms of step() are collective, and leave the gradients as they are. With only AdamW and SGD, neither waits
  /// for the device. An exception in a user's rule aborts the job, since some shards are then a step ahead of others.
  void step() { update({}, {}); }
  /// Steps as if the gradients had been divided by `loss_scale` and clipped to `max_norm`, which may be infinite.
  /// Returns their norm, an fp32 scalar on the device. If that is not finite, every rank skips the step: weights,
  /// state and counts stay as they are. If any `groups` are given, only those are measured and updated.
  Tensor step(float max_norm, Norm kind = Norm::kTwo, float loss_scale = 1, std::span<const int> groups = {});
  /// How many steps in a row were skipped before the last one.
  int64_t skipped_in_a_row() const { return skipped_in_a_row_; }

  void zero_grad() { engine_.zero_grad(); }

  // State dicts use the rest.
  Engine& engine() const { return engine_; }
  /// The rule that keeps state for the parameter, or null.
  const UpdateRule* rule(ParameterId id) const;
  /// How often the parameter has been updated. Waits to hear whether the last step was skipped.
  int64_t steps(ParameterId id);
  void set_steps(ParameterId id, int64_t steps);
  /// Each array is laid out like the flat parameter's shard. Array i holds the i-th state of each member's rule, and is
  /// undefined if no member has one.
  using State = std::vector<ShardArray>;
  State& state(const FlatParameter& flat) { return states_[&flat]; }

 private:
  static constexpr int kNoGroup = -1;

  struct Progress {
    int group = kNoGroup;
    int64_t steps = 0;
    bool has_state = false;
    bool operator==(const Progress&) const = default;
  };

  /// Neighbours in a shard with equal progress, which one fused kernel updates.
  struct Run;

  void update(const Clipping& clipping, std::span<const int> groups);
  void settle();
  std::vector<Run> plan_runs(const FlatParameter& flat) const;
  void update_fused(FlatParameter& flat, const Tensor& grad_factor);
  std::vector<UpdatedParameter> parameters_of(int group, bool used_only);
  /// Calls `use` with what updates a group that is not fused.
  template <class Use>
  void with_update(int group, bool used_only, const Use& use);
  void update_unfused(const Clipping& clipping);
  bool is_fused(int group) const;

  Engine& engine_;
  std::vector<UpdateRule> rules_;
  std::vector<Progress> progress_;  // This is indexed by ParameterId.
  std::unordered_map<const FlatParameter*, State> states_;
  std::vector<ParameterId> frozen_at_load_;
  bool warmed_up_ = false;

  // A step is counted when it is enqueued, and taken back once its norm has reached the host and is not finite.
  std::vector<uint8_t> counted_;  // Whether the last step counted for each parameter.
  Tensor last_norm_;
  std::optional<Event> norm_arrival_;
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace fsdp
