#include "trainer/loop.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>
#include <set>

#include "collectives/agreement.h"
#include "fsdp/nn/modes.h"
#include "nn/module_access.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/loss_totals.h"

namespace fsdp::trainer {
namespace {

/// Returns the parameters that Muon has taken.
std::set<ParameterId> add_muon_group(JobState& job, const nn::Module& model, const UpdateRule& muon) {
  std::set<ParameterId> ids;
  for (const nn::Parameter& matrix : nn::hidden_matrices(model)) {
    if (matrix.trainable()) ids.insert(nn::ModuleAccess::binding(matrix)->id);
  }
  require(!ids.empty(),
          "Muon updates the matrices of a model's blocks, and this one trains none. Give --optimizer adamw");
  job.add_group(muon, std::vector(ids.begin(), ids.end()));
  return ids;
}

/// Biases and norms' scales are not decayed.
void add_groups(JobState& job, const nn::Module& model, const TrainSettings& settings) {
  const bool muon = settings.rule.target<Muon>() != nullptr;
  const std::set<ParameterId> taken = muon ? add_muon_group(job, model, settings.rule) : std::set<ParameterId>();
  std::vector<ParameterId> matrices, others;
  for (const ParameterId id : job.engine().parameters()) {
    if (!taken.contains(id)) (job.engine().spec(id).shape.dims() >= 2 ? matrices : others).push_back(id);
  }
  const UpdateRule rule = muon ? settings.beside_muon : settings.rule;
  job.add_group(rule, matrices);
  job.add_group(rule.without_weight_decay(), others);
}

Loss compute_loss(const detail::BoundObjective& objective, const Dataset& data, const Samples& samples, Batch batch) {
  if (objective.reference) batch.reference = objective.reference(data, samples, batch);
  return objective.loss(batch);
}

/// Returns this rank's micro-batch in a round. A rank that has run out gets an empty one.
Samples own_in_round(const Communicator& ranks, std::span<const Samples> micro_batches, int64_t round) {
  const int64_t index = round * ranks.size() + ranks.rank();
  if (index < std::ssize(micro_batches)) return micro_batches[index];
  return {.position = micro_batches.back().position + micro_batches.back().size()};
}

/// If a sample is damaged, this notes the first such complaint and returns an empty batch, so the rank stays in step.
Batch load_or_complain(nn::JobContext& context, const Dealer& dealer, const Samples& samples,
                       std::optional<std::string>& complaint) {
  Device& device = JobAccess::state(context.job()).device();
  const Span span(device.timeline(), device.compute(), "batch", {Activity::kData});
  try {
    return dealer.load(context, samples);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    // If the other ranks will not ask, this one must end the job.
    if (!dealer.data().may_fail()) fail("{}", error.what());
    if (!complaint) complaint = error.what();
    return dealer.load(context, {});
  }
}

void throw_first_complaint(Engine& engine, const std::optional<std::string>& complaint, std::string_view label) {
  if (const auto first = first_complaint(engine.host(), complaint, label)) throw BadData(first->text);
}

/// All ranks hear of a damaged sample before any begins its forward pass, so they can still save.
Batch load_together(nn::JobContext& context, const Dealer& dealer, const Samples& samples) {
  std::optional<std::string> complaint;
  Batch batch = load_or_complain(context, dealer, samples, complaint);
  if (dealer.data().may_fail()) throw_first_complaint(nn::engine_of(context), complaint, "samples read");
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
      order_(order_samples(task_, settings_)),
      dealer_(task_.objective, *task_.training, settings_.micro_batch, settings_.packed_parts) {
  const int ranks = job_.topology().size;
  add_groups(job_, task_.model(), settings_);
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
  const bool has_tokens = dynamic_cast<const SequenceDataset*>(task_.training.get()) != nullptr;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t sample = order_[samples_taken_ + i];
    metrics.targets += task_.objective.count(*task_.training, sample);
    if (has_tokens) metrics.tokens += task_.training->length(sample);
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
  const std::vector<Samples> micro_batches = dealer_.divide(order_, samples_taken_, count);
  const int64_t rounds = ceil_div(std::ssize(micro_batches), engine.host().size());

  modes_.restore();
  LossTotals totals(engine);
  for (int64_t round = 0; round < rounds; ++round) {
    const bool last = round + 1 == rounds;
    const Samples samples = own_in_round(engine.host(), micro_batches, round);
    data.prefetch(last ? own_in_round(engine.host(), dealer_.divide(order_, samples_taken_ + count, count), 0)
                       : own_in_round(engine.host(), micro_batches, round + 1));
    engine.set_sync(last ? Sync::kAll : Sync::kShardGroup);
    context_.seed_dropout(dropout_key, samples.position - samples_taken_, samples.size());
    const Loss loss = compute_loss(task_.objective, data, samples, load_together(context_, dealer_, samples));
    totals.check(loss);
    // An empty batch only keeps this rank in step. A term that it has all the same, such as a penalty, must not count.
    loss.sum.backward(samples.size() == 0 ? 0 : static_cast<float>(scale / static_cast<double>(metrics.targets)));
    totals.add(loss, samples);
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

void for_each_batch(nn::JobContext& context, const detail::BoundObjective& objective, const Dataset& data,
                    int64_t micro_batch, const std::function<void(const Samples&, const Batch&)>& visit) {
  Engine& engine = nn::engine_of(context);
  const Dealer dealer(objective, data, micro_batch);
  constexpr int64_t kMicroBatchesAtOnce = 1024;  // The memory for dealing does not grow with the data.
  const int64_t window = kMicroBatchesAtOnce * micro_batch;

  const nn::NoGrad no_grad(context);
  const TrainingModes modes(*objective.model);
  objective.model->eval();
  std::optional<std::string> complaint;
  for (int64_t start = 0; start < data.size(); start += window) {
    const std::vector<Samples> micro_batches =
        dealer.divide({data.size(), std::nullopt}, start, std::min(window, data.size() - start));
    for (int64_t round = 0; round < ceil_div(std::ssize(micro_batches), engine.host().size()); ++round) {
      data.prefetch(own_in_round(engine.host(), micro_batches, round + 1));
      const Samples samples = own_in_round(engine.host(), micro_batches, round);
      visit(samples, load_or_complain(context, dealer, samples, complaint));
    }
  }
  modes.restore();
  throw_first_complaint(engine, complaint, "evaluated");
}

Evaluation evaluate(nn::JobContext& context, const detail::BoundObjective& objective, const Dataset& data,
                    int64_t micro_batch) {
  int64_t targets = 0;
  for (int64_t sample = 0; sample < data.size(); ++sample) targets += objective.count(data, sample);
  require(targets > 0, "there is no loss to evaluate, since no sample has a target");
  LossTotals totals(nn::engine_of(context));
  for_each_batch(context, objective, data, micro_batch, [&](const Samples& samples, const Batch& batch) {
    const Loss loss = compute_loss(objective, data, samples, batch);
    totals.check(loss);
    totals.add(loss, samples);
  });
  totals.reduce();
  const double loss = totals.mean_loss(targets);
  if (!std::isfinite(loss)) {
    throw Diverged("the loss in evaluation is NaN or infinite, so the model has diverged. Train it with a lower --lr");
  }
  return {loss, totals.mean_metrics(targets), targets, data.target_noun()};
}

}  // namespace fsdp::trainer
