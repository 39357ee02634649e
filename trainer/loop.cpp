#include "trainer/loop.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>

#include "collectives/agreement.h"
#include "fsdp/nn/modes.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/loss_totals.h"

namespace fsdp::trainer {
namespace {

/// Biases and norms' scales are not decayed.
void add_groups_by_decay(JobState& job, const UpdateRule& rule) {
  std::vector<ParameterId> matrices, others;
  for (const ParameterId id : job.engine().parameters()) {
    (job.engine().spec(id).shape.dims() >= 2 ? matrices : others).push_back(id);
  }
  job.add_group(rule, matrices);
  job.add_group(rule.without_weight_decay(), others);
}

/// Deals out the `count` samples from `start` on, and returns this rank's micro-batch in round `round`. A rank that has
/// run out gets an empty one.
Samples deal(const Communicator& ranks, const data::SampleOrder& order, int64_t start, int64_t count,
             int64_t micro_batch, int64_t round) {
  const int64_t first = std::min((round * ranks.size() + ranks.rank()) * micro_batch, count);
  Samples samples{std::vector<int64_t>(std::min(micro_batch, count - first)), start + first};
  for (int64_t i = 0; i < samples.size(); ++i) samples.indices[i] = order[samples.position + i];
  return samples;
}

/// If a sample is damaged, this notes the first such complaint and returns an empty batch, so the rank stays in step.
Batch load_or_complain(nn::JobContext& context, const Dataset& data, const Samples& samples,
                       std::optional<std::string>& complaint) {
  Device& device = JobAccess::state(context.job()).device();
  const Span span(device.timeline(), device.compute(), "batch", {Activity::kData});
  try {
    return data.load(context, samples);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    if (!data.may_fail()) fail("{}", error.what());  // The other ranks will not ask, so this one must end the job.
    if (!complaint) complaint = error.what();
    return data.load(context, {});
  }
}

void throw_first_complaint(Engine& engine, const std::optional<std::string>& complaint, std::string_view label) {
  if (const auto first = first_complaint(engine.host(), complaint, label)) throw BadData(first->text);
}

/// All ranks hear of a damaged sample before any begins its forward pass, so they can still save.
Batch load_together(nn::JobContext& context, const Dataset& data, const Samples& samples) {
  std::optional<std::string> complaint;
  Batch batch = load_or_complain(context, data, samples, complaint);
  if (data.may_fail()) throw_first_complaint(nn::engine_of(context), complaint, "samples read");
  return batch;
}

}  // namespace

int64_t peak_bytes_of_any_rank(Engine& engine) {
  std::array peak{engine.backend().device().total_stats().reserved_bytes};
  engine.host().all_reduce(Tensor::borrow(peak), Reduction::kMax, engine.groups().label("peak memory")).wait();
  return peak[0];
}

data::SampleOrder order_samples(const Task& task, const TrainSettings& settings) {
  return {task.training->size(), settings.shuffle ? std::optional(derive_key(settings.seed, "shuffle")) : std::nullopt};
}

TrainingLoop::TrainingLoop(nn::JobContext& context, Task task, TrainSettings settings)
    : context_(context),
      job_(JobAccess::state(context.job())),
      task_(std::move(task)),
      modes_(task_.model()),
      settings_(std::move(settings)),
      order_(order_samples(task_, settings_)) {
  const int ranks = job_.topology().size;
  add_groups_by_decay(job_, settings_.rule);
  task_.check_last_pass(settings_.global_batch, ranks, settings_.micro_batch);
  // Batch norm cannot train on a lone sample, so a last round of one takes the next sample too.
  if (std::optional<int64_t>& last = settings_.last_batch; last && task_.mixes_samples()) {
    if (*last % (ranks * settings_.micro_batch) == 1) ++*last;
  }
  if (settings_.scale_loss) scaler_.emplace(context.job());
}

Position TrainingLoop::position() const {
  return {samples_taken_, scaler_ ? std::optional(scaler_->state()) : std::nullopt};
}

void TrainingLoop::restore(const Position& position) {
  samples_taken_ = position.samples;
  if (scaler_ && position.loss_scale) scaler_->restore(*position.loss_scale);
}

StepMetrics TrainingLoop::step(int64_t number) {
  const auto started = std::chrono::steady_clock::now();
  Engine& engine = job_.engine();
  const Span span(job_.device().timeline(), job_.device().compute(), "step " + std::to_string(number));
  StepMetrics metrics{.step = number, .lr = settings_.schedule.rate(number, settings_.steps)};
  const int64_t count =
      number == settings_.steps && settings_.last_batch ? *settings_.last_batch : settings_.global_batch;
  for (int64_t i = 0; i < count; ++i) {
    metrics.targets += task_.objective.count(*task_.training, order_[samples_taken_ + i]);
  }
  if (scaler_) metrics.loss_scale = scaler_->scale();
  engine.set_step(number);
  if (metrics.targets > 0) update(metrics, count);
  samples_taken_ += count;
  engine.set_step(number);  // What follows, such as validation, still belongs to this step.
  metrics.peak_bytes = peak_bytes_of_any_rank(engine);
  metrics.step_ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - started).count();
  return metrics;
}

void TrainingLoop::update(StepMetrics& metrics, int64_t count) {
  Engine& engine = job_.engine();
  Optimizer& optimizer = job_.optimizer();
  const Dataset& data = *task_.training;
  const float scale = metrics.loss_scale.value_or(1);
  const uint64_t dropout_key = derive_key(derive_key(settings_.seed, "dropout"), static_cast<uint64_t>(metrics.step));
  const int64_t rounds = ceil_div(count, engine.host().size() * settings_.micro_batch);
  const auto samples_in = [&](int64_t round) {
    // The round after the last is the next step's first.
    return deal(engine.host(), order_, samples_taken_ + round / rounds * count, count, settings_.micro_batch,
                round % rounds);
  };

  modes_.restore();
  LossTotals totals(engine);
  for (int64_t round = 0; round < rounds; ++round) {
    const Samples samples = samples_in(round);
    data.prefetch(samples_in(round + 1));
    engine.set_sync(round + 1 < rounds ? Sync::kShardGroup : Sync::kAll);
    context_.seed_dropout(dropout_key, samples.position - samples_taken_, samples.size());
    const Loss loss = task_.objective.loss(load_together(context_, data, samples));
    totals.add(loss, samples);
    // An empty batch only keeps this rank in step. A term that it has all the same, such as a penalty, must not count.
    loss.sum.backward(samples.size() == 0 ? 0 : static_cast<float>(scale / static_cast<double>(metrics.targets)));
  }
  totals.reduce();
  optimizer.set_lr(metrics.lr);
  const float max_norm = settings_.clip > 0 ? settings_.clip : std::numeric_limits<float>::infinity();
  const Tensor norm = optimizer.step(max_norm, Norm::kTwo, scale);

  // The step is enqueued. Only now does the host wait for the device.
  metrics.loss = totals.mean_loss(metrics.targets);
  metrics.metrics = totals.mean_metrics(metrics.targets);
  metrics.grad_norm = to_host<float>(job_.device(), norm).front();
  const bool skipped = scaler_ && scaler_->update(metrics.grad_norm, metrics.loss);
  engine.zero_grad();
  if (skipped || (std::isfinite(metrics.loss) && std::isfinite(metrics.grad_norm))) return;
  throw Diverged(fmt::format("training diverged at step {}: the {} is NaN or infinite. Lower --lr, or add --warmup",
                             metrics.step, std::isfinite(metrics.loss) ? "gradient norm" : "loss"));
}

Evaluation evaluate(nn::JobContext& context, const detail::BoundObjective& objective, const Dataset& data,
                    int64_t micro_batch) {
  int64_t targets = 0;
  for (int64_t sample = 0; sample < data.size(); ++sample) targets += objective.count(data, sample);
  require(targets > 0, "there is no loss to evaluate, since no sample has a target");
  Engine& engine = nn::engine_of(context);
  const auto samples_in = [&](int64_t round) {
    return deal(engine.host(), {data.size(), std::nullopt}, 0, data.size(), micro_batch, round);
  };

  const nn::NoGrad no_grad(context);
  const TrainingModes modes(*objective.model);
  objective.model->eval();
  LossTotals totals(engine);
  std::optional<std::string> complaint;
  for (int64_t round = 0; round < ceil_div(data.size(), engine.host().size() * micro_batch); ++round) {
    data.prefetch(samples_in(round + 1));
    const Samples samples = samples_in(round);
    totals.add(objective.loss(load_or_complain(context, data, samples, complaint)), samples);
  }
  modes.restore();
  throw_first_complaint(engine, complaint, "evaluated");
  totals.reduce();
  const double loss = totals.mean_loss(targets);
  if (!std::isfinite(loss)) {
    throw Diverged("the loss in evaluation is NaN or infinite, so the model has diverged. Train it with a lower --lr");
  }
  return {loss, totals.mean_metrics(targets), targets, data.target_noun()};
}

}  // namespace fsdp::trainer
