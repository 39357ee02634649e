// What a job does with gradients: when they are reduced, how they are scaled and clipped, and the update.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "collectives/agreement.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "sharding/cleanup.h"
#include "sharding/job_handle.h"
#include "sharding/slots.h"

namespace fsdp {
namespace {

/// The filter runs outside any call on the job, so it may make calls of its own, and its exceptions pass unchanged.
std::optional<std::vector<ParameterId>> choose_parameters(const Engine& engine, const Job::Filter& filter) {
  if (!filter) return std::nullopt;
  std::vector<ParameterId> chosen = engine.parameters();
  std::erase_if(chosen, [&](ParameterId id) { return !filter(describe_for_c(engine.spec(id))); });
  return chosen;
}

/// Tells one set of frozen parameters from another.
std::string describe_frozen(const Engine& engine) {
  int64_t count = 0;
  uint64_t hash = 0;
  for (const ParameterId id : engine.parameters()) {
    if (engine.spec(id).trainable) continue;
    ++count;
    hash = derive_key(hash, static_cast<uint64_t>(id));
  }
  return count == 0 ? "" : fmt::format(", {} frozen with the hash {:08x}", count, static_cast<uint32_t>(hash));
}

/// Returns the limit for the norm, once all ranks have agreed on the update. Collective.
float agree_on_limit(JobState& job, float max_norm, float loss_scale, Norm norm, std::span<const int> groups = {}) {
  constexpr std::array kNorms{"", " in the 1-norm", " in the infinity norm"};
  const Optimizer* optimizer = job.find_optimizer();
  job.engine().require_idle("clip or step");
  std::string update = fmt::format("max_norm {}{}, loss_scale {}, {}", max_norm, kNorms.at(static_cast<size_t>(norm)),
                                   loss_scale, optimizer != nullptr ? optimizer->describe() : "no optimizer");
  update += describe_frozen(job.engine());
  for (const int group : groups) update += fmt::format(", for group {}", group);
  require_agreement(job.engine().host(), "the update", update);
  require(max_norm >= 0 && loss_scale > 0 && std::isfinite(loss_scale),
          "max_norm and loss_scale are {} and {}. Give 0 for no limit and 1 for no scale, or positive numbers",
          max_norm, loss_scale);
  return max_norm == 0 ? std::numeric_limits<float>::infinity() : max_norm;
}

void require_groups_for_all(const Optimizer& optimizer) {
  const Engine& engine = optimizer.engine();
  std::vector<ParameterId> left = engine.parameters();
  std::erase_if(left, [&](ParameterId id) { return optimizer.has_group(id) || !engine.spec(id).trainable; });
  if (left.empty()) return;
  fail("no optimizer takes the parameter '{}'{}, so it would never learn. Give it to one, or freeze it",
       engine.spec(left.front()).name, left.size() > 1 ? fmt::format(" and {} more", left.size() - 1) : "");
}

/// Warns after a few skipped steps, and then after ten times as many each time. A loss scale that starts too high takes
/// some twenty steps to come down.
void warn_of_skipped_steps(const Logger& log, int64_t skipped, float loss_scale) {
  int64_t threshold = loss_scale == 1 ? 3 : 30;
  while (threshold < skipped) threshold *= 10;
  if (skipped != threshold) return;
  log.warn(
      fmt::format("{} steps in a row were skipped, since their gradients were NaN or infinite, so the model is not "
                  "learning. Check the loss and the data, or lower the learning rate",
                  skipped));
}

float read_norm(const JobState& job, const Tensor& norm) { return to_host<float>(job.device(), norm).front(); }

/// Names the first gradient that is not finite. It reads them in chunks, since they may fit on no host. Collective.
std::string first_gradient_not_finite(Engine& engine) {
  Staging staging;
  for (const Slot& slot : gradient_slots(engine)) {
    bool finite = true;
    broadcast_slot(engine, slot, staging, [&](int64_t /*first*/, const Tensor& values) {
      finite = finite && std::ranges::all_of(values.values<float>(), [](float x) { return std::isfinite(x); });
    });
    if (!finite) return fmt::format("the gradient of '{}'", slot.names.front());
  }
  return "the gradient norm";
}

}  // namespace

fsdp_parameter describe_for_c(const ParameterSpec& spec) {
  return {.name = spec.name.c_str(),
          .shape = spec.shape.extents().data(),
          .ndim = spec.shape.dims(),
          .frozen = spec.trainable ? 0 : 1,
          .init = static_cast<int32_t>(spec.init.kind),
          .init_value = spec.init.value};
}

Tensor JobState::step(float max_norm, float loss_scale, Norm norm, std::span<const int> groups) {
  Optimizer& updater = optimizer();
  const float limit = agree_on_limit(*this, max_norm, loss_scale, norm, groups);
  require_groups_for_all(updater);
  if (const std::optional<ParameterId> id = updater.take_frozen_since_load()) {
    log_.warn(
        fmt::format("'{}' was trained before the checkpoint, but is frozen now. Checkpoints do not say what is "
                    "frozen, so unfreeze it after the load if it is to go on learning",
                    engine().spec(*id).name));
  }
  Tensor measured = updater.step(limit, norm, loss_scale, groups);
  freeze_groups();
  warn_of_skipped_steps(log_, updater.skipped_in_a_row(), loss_scale);
  return measured;
}

Tensor JobState::clip_grad_norm(float max_norm, float loss_scale, Norm norm) {
  return fsdp::clip_grad_norm(engine(), agree_on_limit(*this, max_norm, loss_scale, norm), norm, loss_scale);
}

void Job::add_optimizer(const UpdateRule& rule, const Filter& filter) {
  handle_->notify(&JobHooks::before_using_state);
  const auto parameters = choose_parameters(handle_->state->engine(), filter);
  handle_->call([&](JobState& job) { job.add_group(rule, parameters); });
}

void Job::set_lr(double lr, int32_t group) {
  handle_->call([&](JobState& job) {
    require(group >= -1, "the optimizer has no group {}. They count from 0, and -1 stands for all", group);
    group == -1 ? job.optimizer().set_lr(lr) : job.optimizer().set_lr(group, lr);
  });
}

std::vector<MicroBatch> Job::deal(int64_t count) const {
  require(count > 0, "a step cannot have {} micro-batches", count);
  require(sums_gradients(), "dealt micro-batches need the ranks' gradients summed. Give the job .sum_gradients = 1");
  std::vector<MicroBatch> own;
  for (int64_t index = rank(); index - rank() < count; index += size()) {
    own.push_back({index % count, index < count ? 1 / static_cast<float>(count) : 0});
  }
  return own;
}

void Job::set_sync(Sync sync) {
  handle_->call([&](JobState& job) { job.engine().set_sync(sync); });
}

float Job::step(float max_norm, float loss_scale, Norm norm) {
  handle_->notify_of_step();
  return handle_->call([&](JobState& job) { return read_norm(job, job.step(max_norm, loss_scale, norm)); });
}

float Job::clip_grad_norm(float max_norm, float loss_scale, Norm norm) {
  handle_->notify(&JobHooks::before_using_gradients);
  return handle_->call([&](JobState& job) { return read_norm(job, job.clip_grad_norm(max_norm, loss_scale, norm)); });
}

void Job::zero_grad() {
  handle_->call([](JobState& job) { job.engine().zero_grad(); });
  handle_->notify(&JobHooks::after_zero_grad);
}

NoSync::NoSync(Job& job, Sync sync) : job_(job), before_(JobAccess::state(job).engine().sync_) { job.set_sync(sync); }

// An exception may end the scope in the middle of a pass, which set_sync would refuse.
NoSync::~NoSync() {
  ignoring_failure([this] { JobAccess::state(job_).engine().sync_ = before_; });
}

LossScaler::LossScaler(Job& job, const LossScaleOptions& options)
    : job_(job), options_(options), state_{options.initial} {
  require(options.minimum > 0 && options.initial >= options.minimum && std::isfinite(options.initial),
          "a loss scale must start finite and at or above a positive minimum, not at {} with a minimum of {}",
          options.initial, options.minimum);
  require(options.growth_interval > 0, "the loss scale cannot grow every {} steps", options.growth_interval);
}

bool LossScaler::update(float grad_norm, double loss) {
  if (!std::isfinite(grad_norm)) {
    if (state_.scale <= options_.minimum) give_up(loss);
    state_ = {std::max(state_.scale / 2, options_.minimum)};
    return true;
  }
  // Without a ceiling, gradients that are all zero would let the scale grow to infinity.
  constexpr float kCeiling = 0x1p40F;
  if (++state_.clean_steps >= options_.growth_interval)
    state_ = {state_.scale < kCeiling ? 2 * state_.scale : state_.scale};
  return false;
}

void LossScaler::restore(const State& state) {
  require(state.scale > 0 && std::isfinite(state.scale) && state.clean_steps >= 0,
          "a loss scale of {} after {} clean steps cannot be restored", state.scale, state.clean_steps);
  state_ = state;
}

void LossScaler::give_up(double loss) const {
  Engine& engine = JobAccess::state(job_).engine();
  const std::string culprit = std::isfinite(loss) ? first_gradient_not_finite(engine) : "the loss";
  throw Diverged(fmt::format(
      "training diverged at step {}: {} is NaN or infinite even at the smallest loss scale, {}. Lower the learning "
      "rate, or use bf16, which has fp32's range",
      engine.step() - 1, culprit, state_.scale));
}

}  // namespace fsdp
