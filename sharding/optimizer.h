#pragma once

#include <array>
#include <unordered_map>
#include <variant>
#include <vector>

#include "sharding/clip.h"
#include "sharding/shard_array.h"

namespace fsdp {

using UpdateRule = std::variant<AdamW, Sgd>;

struct ParameterGroup {
  UpdateRule rule;
  std::vector<ParameterId> parameters;
};

/// Updates this rank's shards, and keeps state for those alone. As in PyTorch, a parameter without a gradient on any
/// rank is left as it is: no decay, no momentum, and no step counted.
class Optimizer {
 public:
  /// Make it after the last unit is added. It allocates its state and the gradient shards at once, so that a run that
  /// does not fit fails before its first step. Parameters in no group, and frozen ones, are never updated.
  Optimizer(Engine& engine, const std::vector<ParameterGroup>& groups);
  /// One group of all parameters.
  Optimizer(Engine& engine, const UpdateRule& rule) : Optimizer(engine, {{rule, engine.parameters()}}) {}
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  /// Before the first step. If it is refused, nothing has changed.
  void add_group(const ParameterGroup& group);
  /// Of each group.
  const std::vector<UpdateRule>& rules() const { return rules_; }
  int64_t count_parameters(size_t group) const;

  /// Sets the learning rate of every group, or of one.
  void set_lr(double lr);
  void set_lr(size_t group, double lr);

  /// Collective, like the next. Neither waits for the device, nor changes the gradients.
  void step() { update({}); }
  /// Steps as if the gradients had been divided by `loss_scale` and clipped to `max_norm`, which may be infinite.
  /// Returns their norm, an fp32 scalar on the device. If that is not finite, every rank skips the step: weights,
  /// moments and counts stay as they are.
  Tensor step(float max_norm, Norm kind = Norm::kTwo, float loss_scale = 1);

  void zero_grad() { engine_.zero_grad(); }

  // For state dicts.
  Engine& engine() const { return engine_; }
  /// The rule that updates the parameter, or null.
  const UpdateRule* rule(ParameterId id) const;
  /// How often the parameter has been updated. Waits to hear whether the last step was skipped.
  int64_t steps(ParameterId id);
  void set_steps(ParameterId id, int64_t steps);
  /// Shaped like the flat parameter's shard: AdamW's two moments, or SGD's velocity. Undefined where no member needs
  /// them.
  using State = std::array<ShardArray, 2>;
  State& state(const FlatParameter& flat) { return states_[&flat]; }

 private:
  static constexpr int kNoGroup = -1;

  struct Progress {
    int group = kNoGroup;
    int64_t steps = 0;
    bool operator==(const Progress&) const = default;
  };

  /// Neighbours in a shard with equal progress, which one kernel updates.
  struct Run;

  void allocate(FlatParameter& flat);
  void update(const Tensor& grad_factor);
  void settle();
  std::vector<Run> plan_runs(const FlatParameter& flat) const;
  void update_flat_parameter(FlatParameter& flat, const Tensor& grad_factor);

  Engine& engine_;
  std::vector<UpdateRule> rules_;
  std::vector<Progress> progress_;  // By parameter.
  std::unordered_map<const FlatParameter*, State> states_;

  // A step is counted when it is enqueued, and taken back once its norm has reached the host and is not finite.
  std::vector<uint8_t> counted_;  // By parameter.
  Tensor last_norm_;
  std::optional<Event> norm_arrival_;
};

}  // namespace fsdp
