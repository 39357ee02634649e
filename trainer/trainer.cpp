#include "trainer/trainer.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>

#include "collectives/agreement.h"
#include "nn/autograd.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::trainer {
namespace {

/// Biases and norms' scales are not decayed.
std::vector<ParameterGroup> split_by_decay(const Engine& engine, const UpdateRule& rule) {
  ParameterGroup decayed{rule};
  ParameterGroup others{rule.without_weight_decay()};
  for (const ParameterId id : engine.parameters()) {
    (engine.spec(id).shape.dims() >= 2 ? decayed : others).parameters.push_back(id);
  }
  return {decayed, others};
}

/// Deals out the `count` samples from `start` on, and returns this rank's micro-batch in round `round`. A rank that has
/// run out gets an empty one.
data::Batch deal(const Communicator& ranks, const data::SampleOrder& order, int64_t start, int64_t count,
                 int64_t micro_batch, int64_t round) {
  const int64_t first = std::min((round * ranks.size() + ranks.rank()) * micro_batch, count);
  data::Batch batch{std::vector<int64_t>(std::min(micro_batch, count - first)), start + first};
  for (int64_t i = 0; i < batch.size(); ++i) batch.samples[i] = order[batch.position + i];
  return batch;
}

/// All ranks hear of a damaged sample before any begins its forward pass, so they stay in step and can still save.
void fetch_together(nn::JobContext& context, const Task& task, const data::Batch& batch) {
  if (!task.may_meet_bad_data()) return;
  std::optional<std::string> bad_data;
  try {
    const Span span(JobAccess::state(context.job()).device().timeline(),
                    JobAccess::state(context.job()).device().compute(), "batch", {Activity::kData});
    task.fetch(batch);
  } catch (const BadData& error) {
    bad_data = error.what();
  }
  if (const auto first = first_complaint(nn::engine_of(context).host(), bad_data, "samples read"))
    throw BadData(first->text);
}

}  // namespace

int64_t peak_bytes_of_any_rank(Engine& engine) {
  std::array peak{engine.backend().device().total_stats().reserved_bytes};
  engine.host().all_reduce(Tensor::borrow(peak), Reduction::kMax, engine.groups().label("peak memory")).wait();
  return peak[0];
}

Trainer::Trainer(nn::JobContext& context, const Task& task, const TrainSettings& settings)
    : context_(context),
      task_(task),
      settings_(settings),
      order_(task.samples(), settings.shuffle ? std::optional(derive_key(settings.seed, "shuffle")) : std::nullopt),
      optimizer_(nn::engine_of(context), split_by_decay(nn::engine_of(context), settings.rule)) {
  task.check_training_round(
      (settings.global_batch - 1) % (nn::engine_of(context).host().size() * settings.micro_batch) + 1);
  // Batch norm cannot train on a lone sample, so a last round of one takes the next sample too.
  if (std::optional<int64_t>& last = settings_.last_batch; last && task.mixes_samples()) {
    if (*last % (nn::engine_of(context).host().size() * settings.micro_batch) == 1) ++*last;
  }
  if (settings.scale_loss) scaler_.emplace(context.job());
}

Position Trainer::position() const {
  return {samples_taken_, scaler_ ? std::optional(scaler_->state()) : std::nullopt};
}

void Trainer::restore(const Position& position) {
  samples_taken_ = position.samples;
  if (scaler_ && position.loss_scale) scaler_->restore(*position.loss_scale);
}

StepMetrics Trainer::step(int64_t number) {
  const auto started = std::chrono::steady_clock::now();
  Engine& engine = nn::engine_of(context_);
  const Span span(JobAccess::state(context_.job()).device().timeline(),
                  JobAccess::state(context_.job()).device().compute(), "step " + std::to_string(number));
  StepMetrics metrics{.step = number, .lr = settings_.schedule.rate(number, settings_.steps)};
  const int64_t count =
      number == settings_.steps && settings_.last_batch ? *settings_.last_batch : settings_.global_batch;
  for (int64_t i = 0; i < count; ++i) metrics.targets += task_.targets(order_[samples_taken_ + i]);
  if (scaler_) metrics.loss_scale = scaler_->scale();
  engine.set_step(number);
  if (metrics.targets > 0) update(metrics, count);
  samples_taken_ += count;
  engine.set_step(number);  // What follows, such as validation, still belongs to this step.
  metrics.peak_bytes = peak_bytes_of_any_rank(engine);
  metrics.step_ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - started).count();
  return metrics;
}

void Trainer::update(StepMetrics& metrics, int64_t count) {
  Engine& engine = nn::engine_of(context_);
  const auto targets = static_cast<double>(metrics.targets);
  const float scale = metrics.loss_scale.value_or(1);
  const uint64_t dropout_key = derive_key(derive_key(settings_.seed, "dropout"), static_cast<uint64_t>(metrics.step));
  const int64_t rounds = ceil_div(count, engine.host().size() * settings_.micro_batch);
  const auto batch_in = [&](int64_t round) {
    const int64_t start =
        samples_taken_ + round / rounds * count;  // The round after the last is the next step's first.
    return deal(engine.host(), order_, start, count, settings_.micro_batch, round % rounds);
  };

  task_.model().train();
  const Tensor total_loss = kernels::make_exact_total(engine.backend());
  for (int64_t round = 0; round < rounds; ++round) {
    const data::Batch batch = batch_in(round);
    task_.expect(batch_in(round + 1));
    fetch_together(context_, task_, batch);
    engine.set_sync(round + 1 < rounds ? Sync::kShardGroup : Sync::kAll);
    context_.seed_dropout(dropout_key, batch.position - samples_taken_);
    const nn::Variable loss = task_.loss(context_, batch);
    kernels::add_exactly(engine.backend(), total_loss, value_of(loss));
    loss.backward(static_cast<float>(scale / targets));
  }
  engine.all_reduce(total_loss, "loss");
  optimizer_.set_lr(metrics.lr);
  const float max_norm = settings_.clip > 0 ? settings_.clip : std::numeric_limits<float>::infinity();
  const Tensor norm = optimizer_.step(max_norm, Norm::kTwo, scale);

  // The step is enqueued. Only now does the host wait for the device.
  metrics.loss = kernels::read_exact_total(engine.backend(), total_loss) / targets;
  metrics.grad_norm = to_host<float>(JobAccess::state(context_.job()).device(), norm).front();
  const bool skipped = scaler_ && scaler_->update(metrics.grad_norm, metrics.loss);
  optimizer_.zero_grad();
  if (skipped || (std::isfinite(metrics.loss) && std::isfinite(metrics.grad_norm))) return;
  throw Diverged(fmt::format("training diverged at step {}: the {} is NaN or infinite. Lower --lr, or add --warmup",
                             metrics.step, std::isfinite(metrics.loss) ? "gradient norm" : "loss"));
}

int64_t count_targets(const Task& task) {
  int64_t targets = 0;
  for (int64_t sample = 0; sample < task.samples(); ++sample) targets += task.targets(sample);
  return targets;
}

Evaluation evaluate(nn::JobContext& context, const Task& task, int64_t micro_batch) {
  const int64_t targets = count_targets(task);
  require(targets > 0, "there is no loss to evaluate, since no sample has a target");
  Engine& engine = nn::engine_of(context);
  const nn::NoGrad no_grad(context);
  task.model().eval();
  const Tensor total_loss = kernels::make_exact_total(engine.backend());
  const auto batch_in = [&](int64_t round) {
    return deal(engine.host(), {task.samples(), std::nullopt}, 0, task.samples(), micro_batch, round);
  };
  std::optional<std::string> bad_data;
  const auto score_or_keep_step = [&](const data::Batch& batch) {
    try {
      return task.score(context, batch);
    } catch (const BadData& error) {
      if (!bad_data) bad_data = error.what();
      return task.score(context, {});
    }
  };
  std::optional<int64_t> correct;
  for (int64_t round = 0; round < ceil_div(task.samples(), engine.host().size() * micro_batch); ++round) {
    task.expect(batch_in(round + 1));
    const Task::Score score = score_or_keep_step(batch_in(round));
    kernels::add_exactly(engine.backend(), total_loss, value_of(score.loss));
    if (score.correct) correct = correct.value_or(0) + *score.correct;
  }
  if (const auto first = first_complaint(engine.host(), bad_data, "evaluated")) throw BadData(first->text);
  engine.all_reduce(total_loss, "loss");
  const double loss = kernels::read_exact_total(engine.backend(), total_loss);
  if (!std::isfinite(loss)) {
    throw Diverged("the loss in evaluation is NaN or infinite, so the model has diverged. Train it with a lower --lr");
  }
  Evaluation result{.loss = loss / static_cast<double>(targets)};
  if (correct) {
    std::array total{*correct};
    engine.host().all_reduce(Tensor::borrow(total), Reduction::kSum, engine.groups().label("accuracy")).wait();
    result.accuracy = static_cast<double>(total[0]) / static_cast<double>(targets);
  }
  return result;
}

}  // namespace fsdp::trainer
