#include "sharding/optimizer.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "runtime/check.h"
#include "sharding/flat_parameter.h"
#include "sharding/muon.h"

namespace fsdp {
namespace {

/// A fused rule has at most this many arrays of state, which Offloader::for_each_chunk passes over.
constexpr size_t kFusedStates = 2;

/// Tells all ranks of the exception that is being handled, which arose in a rule.
void abort_job(Engine& engine, const UpdateRule& rule) {
  engine.host().note_failure(engine.groups().label("in the optimizer " + rule.name()));
  try {
    throw;
  } catch (const std::exception& error) {
    engine.host().abort(error.what());
  } catch (...) {
    engine.host().abort("an exception of unknown type was thrown");
  }
}

}  // namespace

struct Optimizer::Run {
  Piece piece;
  Progress progress;
};

Optimizer::Optimizer(Engine& engine, const std::vector<ParameterGroup>& groups)
    : engine_(engine),
      progress_(engine.parameters().size()),
      last_norm_(Tensor::empty(engine.backend().device(), {}, DType::kFloat32, Use::kTransfer)) {
  for (const ParameterGroup& group : groups) add_group(group);
}

void Optimizer::add_group(const ParameterGroup& group) {
  check_rule(group.rule);
  if (RuleAccess::kind(group.rule) == RuleKind::kElementwise) require_elementwise(engine_.backend(), group.rule);
  std::vector<Progress> progress = progress_;
  for (const ParameterId id : group.parameters) {
    const std::string& name = engine_.spec(id).name;
    if (group.rule.target<Muon>() != nullptr && engine_.spec(id).trainable) require_matrices(engine_.spec(id));
    int& assigned = progress[static_cast<size_t>(id)].group;
    require(assigned == kNoGroup, "parameter '{}' is listed twice among the optimizer's groups. Keep one", name);
    assigned = static_cast<int>(rules_.size());
  }
  progress_ = std::move(progress);
  rules_.push_back(group.rule);
  for (const ParameterId id : group.parameters) {
    if (engine_.spec(id).trainable) make_state(id);
  }
}

std::string Optimizer::describe() const {
  std::string text;
  for (int group = 0; group < std::ssize(rules_); ++group) {
    text += fmt::format("{}{} of {} parameters", group > 0 ? ", " : "", rules_[group].describe(),
                        std::ranges::count(progress_, group, &Progress::group));
    if (is_fused(group)) continue;
    for (const std::string& name : rules_[group].state_names()) text += " with " + name;
  }
  return text;
}

bool Optimizer::is_fused(int group) const { return RuleAccess::kind(rules_[group]) == RuleKind::kFused; }

Optimizer::~Optimizer() { last_norm_.storage().unbind().fence(norm_arrival_.value_or(Event())); }

void Optimizer::make_state(ParameterId id) {
  Progress& progress = progress_.at(static_cast<size_t>(id));
  if (progress.group == kNoGroup || progress.has_state) return;
  if (rules_[progress.group].target<Muon>() != nullptr) require_matrices(engine_.spec(id));
  FlatParameter& flat = *engine_.place(id).flat;
  const size_t count = rules_[progress.group].state_names().size();
  State& arrays = state(flat);
  arrays.resize(std::max({arrays.size(), count, kFusedStates}));
  for (ShardArray& array : std::span(arrays).first(count)) {
    if (array.defined()) continue;
    array = engine_.offloader().allocate(flat.layout().shard_numel(), DType::kFloat32, Use::kOptimizer);
  }
  flat.grad_shard();
  progress.has_state = true;
}

void Optimizer::make_state_for(const std::function<bool(const std::string& name)>& holds) {
  for (const ParameterId id : engine_.parameters()) {
    const int group = progress_.at(static_cast<size_t>(id)).group;
    if (group == kNoGroup || rule(id) != nullptr || !holds(engine_.spec(id).name + state_suffix(rules_[group], "step")))
      continue;
    make_state(id);
    frozen_at_load_.push_back(id);
  }
}

std::optional<ParameterId> Optimizer::take_frozen_since_load() {
  for (const ParameterId id : std::exchange(frozen_at_load_, {})) {
    if (!engine_.spec(id).trainable) return id;
  }
  return std::nullopt;
}

const UpdateRule* Optimizer::rule(ParameterId id) const {
  const Progress& progress = progress_.at(static_cast<size_t>(id));
  return progress.has_state ? &rules_[progress.group] : nullptr;
}

int64_t Optimizer::steps(ParameterId id) {
  settle();
  return progress_.at(static_cast<size_t>(id)).steps;
}

void Optimizer::set_steps(ParameterId id, int64_t steps) {
  require(steps >= 0, "parameter '{}' cannot have been updated {} times", engine_.spec(id).name, steps);
  settle();
  progress_.at(static_cast<size_t>(id)).steps = steps;
}

void Optimizer::set_lr(double lr) {
  for (size_t group = 0; group < rules_.size(); ++group) set_lr(group, lr);
}

void Optimizer::set_lr(size_t group, double lr) {
  require(group < rules_.size(), "the optimizer has {} groups, so no group {}", rules_.size(), group);
  UpdateRule changed = rules_[group];
  changed.set_lr(lr);
  check_rule(changed);
  rules_[group] = std::move(changed);
}

Tensor Optimizer::step(float max_norm, Norm kind, float loss_scale, std::span<const int> groups) {
  for (const int group : groups) {
    require(group >= 0 && group < std::ssize(rules_), "the optimizer has {} groups, so no group {}", rules_.size(),
            group);
  }
  ParameterFilter measured;
  if (!groups.empty()) {
    measured = [&](ParameterId id) {
      return std::ranges::count(groups, progress_.at(static_cast<size_t>(id)).group) > 0;
    };
  }
  const Clipping clipping = measure_gradients(engine_, max_norm, kind, loss_scale, measured);
  update(clipping, groups);
  Stream& compute = engine_.backend().device().compute();
  compute.copy(last_norm_.data(), clipping.norm.data(), last_norm_.bytes());
  norm_arrival_ = compute.record();
  return clipping.norm;
}

void Optimizer::settle() {
  if (!norm_arrival_) return;
  if (!norm_arrival_->ready()) norm_arrival_->wait();  // Only a host that is a whole step ahead waits here.
  norm_arrival_.reset();
  skipped_in_a_row_ = std::isfinite(last_norm_.values<float>().front()) ? 0 : skipped_in_a_row_ + 1;
  if (skipped_in_a_row_ == 0) return;
  for (size_t id = 0; id < progress_.size(); ++id) progress_[id].steps -= counted_[id];
}

void Optimizer::update(const Clipping& clipping, std::span<const int> groups) {
  require(engine_.parameters().size() == progress_.size(),
          "a unit was added after the optimizer was made. Make the optimizer last");
  engine_.require_idle("change parameters");
  engine_.require_own_weights("take a step");
  engine_.complete_gradients();
  settle();
  counted_ = engine_.agree_on_used();
  for (size_t id = 0; id < progress_.size(); ++id) {
    const bool chosen = groups.empty() || std::ranges::count(groups, progress_[id].group) > 0;
    if (!chosen || !progress_[id].has_state) counted_[id] = 0;
    progress_[id].steps += counted_[id];
    if (counted_[id] != 0) engine_.note_update(engine_.unit_of(static_cast<ParameterId>(id)));
  }
  // Off the device, the next forward pass can start on the first flat parameters while the rest are being updated.
  const auto update_all = [&] {
    for (FlatParameter* flat : engine_.flat_parameters_by_need()) update_fused(*flat, clipping.factor);
    update_unfused(clipping);
  };
  engine_.update_shards(update_all, Engine::Casts::kWritten);
  engine_.set_step(engine_.step() + 1);
}

/// A run spans the padding between its members, where zero weights and gradients stay zero under a fused rule.
std::vector<Optimizer::Run> Optimizer::plan_runs(const FlatParameter& flat) const {
  std::vector<Run> runs;
  bool adjacent = false;
  for (int member = 0; member < flat.layout().members(); ++member) {
    const auto id = static_cast<size_t>(flat.member(member).id);
    const Piece piece = flat.own_piece(member);
    const bool included = counted_[id] != 0 && is_fused(progress_[id].group);
    if (included && adjacent && runs.back().progress == progress_[id]) {
      runs.back().piece.numel = piece.offset + piece.numel - runs.back().piece.offset;
    } else if (included) {
      runs.push_back({piece, progress_[id]});
    }
    adjacent = included;
  }
  return runs;
}

void Optimizer::update_fused(FlatParameter& flat, const Tensor& grad_factor) {
  const std::vector<Run> runs = plan_runs(flat);
  if (runs.empty()) return;
  const Executor on = engine_.offloader().updater();
  const auto update_chunks = [&](int64_t first, std::span<const Tensor> chunks) {
    for (const Run& run : runs) {
      const Piece piece = run.piece.within(first, chunks[0].numel());
      if (piece.numel == 0) continue;
      const auto part = [&](size_t i) {
        return chunks[i].defined() ? chunks[i].slice(piece.offset, piece.numel) : Tensor();
      };
      const UpdateRule& fused = rules_[run.progress.group];
      RuleArguments arguments{.on = on,
                              .weight = part(0),
                              .grad = part(1),
                              .state = {part(3), part(4)},
                              .step = run.progress.steps,
                              .grad_factor = grad_factor,
                              .copy = part(2)};
      arguments.state.resize(fused.state_names().size());
      RuleAccess::apply(fused, arguments);
    }
  };
  State& moments = state(flat);
  engine_.offloader().for_each_chunk({{flat.shard(), Access::kUpdate},
                                      {flat.grad_shard(), Access::kRead},
                                      {flat.cast_shard(), Access::kUpdate},
                                      {moments[0], Access::kUpdate},
                                      {moments[1], Access::kUpdate}},
                                     update_chunks);
}

std::vector<UpdatedParameter> Optimizer::parameters_of(int group, bool used_only) {
  std::vector<UpdatedParameter> parameters;
  for (const ParameterId id : engine_.parameters()) {
    const Progress& progress = progress_[static_cast<size_t>(id)];
    const auto [flat, member] = engine_.place(id);
    if (progress.group != group || !progress.has_state || (used_only && counted_[static_cast<size_t>(id)] == 0))
      continue;
    parameters.push_back({flat, member, state(*flat), progress.steps});
  }
  return parameters;
}

template <class Use>
void Optimizer::with_update(int group, bool used_only, const Use& use) {
  if (const auto* muon = rules_[group].target<Muon>()) {
    use(MuonUpdate(engine_, *muon, parameters_of(group, used_only)));
  } else {
    use(UnfusedUpdate(engine_, rules_[group], parameters_of(group, used_only)));
  }
}

/// These rules cannot skip a step on the device, as a fused kernel does, so the host waits for the norm first.
void Optimizer::update_unfused(const Clipping& clipping) {
  std::vector<int> groups;
  for (int group = 0; group < std::ssize(rules_); ++group) {
    if (!is_fused(group)) groups.push_back(group);
  }
  if (groups.empty()) return;
  const bool clipped = clipping.norm.defined();
  const bool skipped = clipped && !std::isfinite(to_host<float>(engine_.backend().device(), clipping.norm).front());
  Device& updater = engine_.offloader().updater().backend.device();
  const float grad_factor = clipped ? to_host<float>(updater, clipping.factor).front() : 1;

  const bool first_step = !std::exchange(warmed_up_, true);
  for (const int group : groups) {
    try {
      if (first_step) with_update(group, false, [](auto&& each) { each.warm_up(); });
      if (!skipped) with_update(group, true, [&](auto&& each) { each.run(grad_factor); });
    } catch (...) {
      abort_job(engine_, rules_[group]);
      throw;
    }
  }
  if (skipped) return;
  for (FlatParameter* flat : engine_.flat_parameters_by_need()) {
    const auto changed = [&](int member) {
      const auto id = static_cast<size_t>(flat->member(member).id);
      return counted_[id] != 0 && !is_fused(progress_[id].group);
    };
    if (std::ranges::any_of(std::views::iota(0, flat->layout().members()), changed)) flat->refresh_cast_shard();
  }
}

}  // namespace fsdp
