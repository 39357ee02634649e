#include "sharding/optimizer.h"

#include <cmath>

#include "runtime/check.h"
#include "sharding/flat_parameter.h"

namespace fsdp {
namespace {

void require_not_negative(std::string_view name, double value) {
  require(std::isfinite(value) && value >= 0, "the optimizer's {} must be 0 or more, not {}", name, value);
}

void require_fraction(std::string_view name, double value) {
  require(value >= 0 && value < 1, "the optimizer's {} must be at least 0 and below 1, not {}", name, value);
}

void check(const AdamW& rule) {
  require_not_negative("learning rate", rule.lr);
  require_not_negative("weight decay", rule.weight_decay);
  require_fraction("beta1", rule.beta1);
  require_fraction("beta2", rule.beta2);
  require(rule.epsilon > 0, "the optimizer's epsilon must be positive, not {}", rule.epsilon);
}

void check(const Sgd& rule) {
  require_not_negative("learning rate", rule.lr);
  require_not_negative("weight decay", rule.weight_decay);
  require_not_negative("momentum", rule.momentum);
}

size_t count_states(const UpdateRule& rule) {
  const auto* sgd = std::get_if<Sgd>(&rule);
  if (sgd == nullptr) return 2;
  return sgd->momentum == 0 ? 0 : 1;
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
  std::visit([](const auto& rule) { check(rule); }, group.rule);
  std::vector<Progress> progress = progress_;
  for (const ParameterId id : group.parameters) {
    const std::string& name = engine_.spec(id).name;
    int& assigned = progress[static_cast<size_t>(id)].group;
    require(assigned == kNoGroup, "parameter '{}' is listed twice among the optimizer's groups. Keep one", name);
    assigned = static_cast<int>(rules_.size());
  }
  progress_ = std::move(progress);
  rules_.push_back(group.rule);
  for (const auto& flat : engine_.flat_parameters()) {
    if (flat->trainable()) allocate(*flat);
  }
}

int64_t Optimizer::count_parameters(size_t group) const {
  return std::ranges::count(progress_, static_cast<int>(group), &Progress::group);
}

Optimizer::~Optimizer() { last_norm_.storage().unbind().fence(norm_arrival_.value_or(Event())); }

void Optimizer::allocate(FlatParameter& flat) {
  size_t count = 0;
  for (int member = 0; member < flat.layout().members(); ++member) {
    if (const UpdateRule* own = rule(flat.member(member).id)) count = std::max(count, count_states(*own));
  }
  for (ShardArray& array : std::span(state(flat)).first(count)) {
    if (!array.defined())
      array = engine_.offloader().allocate(flat.layout().shard_numel(), DType::kFloat32, Use::kOptimizer);
  }
  flat.grad_shard();
}

const UpdateRule* Optimizer::rule(ParameterId id) const {
  if (!engine_.spec(id).trainable) return nullptr;
  const int group = progress_.at(static_cast<size_t>(id)).group;
  return group == kNoGroup ? nullptr : &rules_[group];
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
  require_not_negative("learning rate", lr);
  std::visit([lr](auto& rule) { rule.lr = lr; }, rules_[group]);
}

Tensor Optimizer::step(float max_norm, Norm kind, float loss_scale) {
  const Clipping clipping = measure_gradients(engine_, max_norm, kind, loss_scale);
  update(clipping.factor);
  Stream& compute = engine_.backend().device().compute();
  compute.copy(last_norm_.data(), clipping.norm.data(), last_norm_.bytes());
  norm_arrival_ = compute.record();
  return clipping.norm;
}

void Optimizer::settle() {
  if (!norm_arrival_) return;
  if (!norm_arrival_->ready()) norm_arrival_->wait();  // Only a host that is a whole step ahead waits here.
  norm_arrival_.reset();
  if (std::isfinite(last_norm_.values<float>().front())) return;
  for (size_t id = 0; id < progress_.size(); ++id) progress_[id].steps -= counted_[id];
}

void Optimizer::update(const Tensor& grad_factor) {
  require(engine_.parameters().size() == progress_.size(),
          "a unit was added after the optimizer was made. Make the optimizer last");
  engine_.require_idle("change parameters");
  engine_.complete_gradients();
  settle();
  counted_ = engine_.agree_on_used();
  for (size_t id = 0; id < progress_.size(); ++id) {
    if (progress_[id].group == kNoGroup) counted_[id] = 0;
    progress_[id].steps += counted_[id];
  }
  // Off the device, the next forward pass can start on the first flat parameters while the rest are being updated.
  const auto update_all = [&] {
    for (FlatParameter* flat : engine_.flat_parameters_by_need()) update_flat_parameter(*flat, grad_factor);
  };
  engine_.update_shards(update_all, Engine::Casts::kWritten);
  engine_.set_step(engine_.step() + 1);
}

/// A run spans the padding between its members, where zero weights and gradients stay zero under either rule.
std::vector<Optimizer::Run> Optimizer::plan_runs(const FlatParameter& flat) const {
  std::vector<Run> runs;
  bool adjacent = false;
  for (int member = 0; member < flat.layout().members(); ++member) {
    const auto id = static_cast<size_t>(flat.member(member).id);
    const Piece piece = flat.own_piece(member);
    if (counted_[id] != 0 && adjacent && runs.back().progress == progress_[id]) {
      runs.back().piece.numel = piece.offset + piece.numel - runs.back().piece.offset;
    } else if (counted_[id] != 0) {
      runs.push_back({piece, progress_[id]});
    }
    adjacent = counted_[id] != 0;
  }
  return runs;
}

void Optimizer::update_flat_parameter(FlatParameter& flat, const Tensor& grad_factor) {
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
      const kernels::Update tensors{.weight = part(0), .grad = part(1), .grad_factor = grad_factor, .copy = part(2)};
      if (const auto* adamw = std::get_if<AdamW>(&rules_[run.progress.group])) {
        kernels::adamw_step(on, tensors, part(3), part(4), *adamw, run.progress.steps);
      } else {
        const Sgd& sgd = std::get<Sgd>(rules_[run.progress.group]);
        kernels::sgd_step(on, tensors, sgd.momentum == 0 ? Tensor() : part(3), sgd);
      }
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

}  // namespace fsdp
