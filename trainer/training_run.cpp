#include "trainer/training_run.h"

#include <array>
#include <cmath>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

std::string as_shell_word(const std::string& text) {
  if (text.find_first_of(" \t\n!\"#$&'()*;<>?[\\]`{|}~") == std::string::npos) return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

}  // namespace

TrainingRun::TrainingRun(nn::JobContext& context, DeclaredModel& declared, TrainOptions options)
    : context_(context),
      job_(JobAccess::state(context.job())),
      declared_(declared),
      options_(std::move(options)),
      writer_(job_, options_) {}

TrainResult TrainingRun::run() {
  const std::string model = RunFolder::model(options_.out);
  if (!prepare()) {
    job_.log().info("the run had finished already. The model is in " + model);
    return {settings_.steps, true};
  }
  const StopSignals signals(options_.handle_signals);
  job_.host().barrier("the run is recorded");
  announce();

  Progress progress(job_.log(), task_.training->target_noun(), steps_done_ + 1, settings_.steps);
  const int signal = train(signals, progress);
  const bool finished = steps_done_ == settings_.steps;
  if (finished) {
    writer_.export_model(loop_->position());
    if (const auto& best = writer_.best()) announce_best(*best);
    job_.log().info(
        fmt::format("finished in {}. The model is in {}{}", format_duration(progress.elapsed_seconds()), model,
                    state_.adapter ? ", and its adapter in " + RunFolder::adapter(options_.out).string() : ""));
  } else {
    writer_.require_saved();
    const std::string advice = options_.arguments.empty()
                                   ? "resume it"
                                   : fmt::format("fsdp train --out {} --resume", as_shell_word(options_.out));
    job_.log().info(fmt::format("stopped at step {}, which is saved in {}. To go on: {}", steps_done_,
                                RunFolder::checkpoints(options_.out).committed(steps_done_).string(), advice));
  }
  if (tracer_) finish_trace();  // It comes last, so that its failure loses nothing.
  return {steps_done_, finished, finished ? 0 : signal};
}

/// Returns the signal that stopped the run, or 0.
int TrainingRun::train(const StopSignals& signals, Progress& progress) {
  const int64_t last = last_step(options_, settings_.steps);
  buffers_.emplace(job_.engine());
  if (steps_done_ == 0) validate_start(progress);
  int signal = 0;
  while (signal == 0 && steps_done_ < last) {
    StepMetrics metrics = take_step(steps_done_ + 1);
    if (++steps_done_ == 1) metrics.initial_validation = initial_validation_;
    if (tracer_) tracer_->after_step();
    validate(metrics);
    writer_.add_metrics(metrics);
    progress.report(metrics);
    const std::optional<std::string> failure = call_on_step(metrics);
    writer_.poll();
    if (!std::isfinite(metrics.loss)) {  // fp16 may yet recover, but this must not displace a checkpoint.
      if (failure) throw Error(*failure);
      continue;
    }

    if (options_.keep_best && metrics.validation)
      writer_.keep_if_best({steps_done_, metrics.validation->loss}, loop_->position());

    // Signals and clocks differ between the ranks, which must all save or none.
    std::array<int64_t, 3> reasons{signals.received(), writer_.save_is_overdue() ? 1 : 0, failure ? 1 : 0};
    job_.host()
        .all_reduce(Tensor::borrow(reasons), Reduction::kMax, job_.engine().groups().label("whether to save"))
        .wait();
    if (reasons[2] != 0) {
      const Complaint first = first_complaint(job_.host(), failure, "on_step").value();
      writer_.save_and_fail(steps_done_, loop_->position(), Error(first.describe()));
    }
    signal = static_cast<int>(reasons[0]);
    const bool due = reasons[1] != 0 || (options_.save_every > 0 && steps_done_ % options_.save_every == 0);
    if (steps_done_ == last ? writer_.saves_last_step() : signal != 0 || due) {
      writer_.save(steps_done_, loop_->position(), signal != 0 || steps_done_ == last);
    }
  }
  return signal;
}

/// Returns the message of what the program's callback has thrown, if anything, so that the step can be saved first.
std::optional<std::string> TrainingRun::call_on_step(const StepMetrics& metrics) const {
  try {
    if (options_.on_step) options_.on_step(metrics);
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  }
  return std::nullopt;
}

/// A step that diverges or meets bad data is undone, so that the one before it can be saved.
StepMetrics TrainingRun::take_step(int64_t number) {
  const Position before = loop_->position();
  const auto undo = [&] {
    job_.engine().zero_grad();
    loop_->restore(before);
    buffers_->restore();
  };
  buffers_->take();
  try {
    StepMetrics metrics = loop_->step(number);
    if (number == last_step(options_, settings_.steps) && !std::isfinite(metrics.loss)) {
      throw Diverged(
          fmt::format("training diverged: at its last step, {}, the loss is NaN or infinite. Lower --lr, or use "
                      "bf16, which has fp32's range",
                      number));
    }
    return metrics;
  } catch (const Diverged& error) {
    if (number == 1) throw;
    undo();
    writer_.save_diverged(steps_done_, before, error);
  } catch (const BadData& error) {
    if (number == 1) throw;
    undo();
    writer_.save_and_fail(steps_done_, before, error);
  }
}

Evaluation TrainingRun::evaluate_validation_data() {
  return evaluate(context_, task_.objective, *task_.validation,
                  task_.micro_batch_to_validate(*task_.validation, settings_.micro_batch));
}

/// Later losses are judged against this one, and damaged validation data shows before any training is spent.
void TrainingRun::validate_start(const Progress& progress) {
  if (!task_.validation) return;
  try {
    initial_validation_ = evaluate_validation_data();
    progress.report_start(*initial_validation_);
  } catch (const Diverged&) {
    // Batch norm has no running statistics yet, so this need not mean that training will fail.
    job_.log().warn("the validation loss of the starting weights is NaN or infinite");
  }
}

/// Training is not lost to a fault in the validation data.
void TrainingRun::validate(StepMetrics& metrics) {
  const bool due =
      steps_done_ == settings_.steps || (settings_.eval_every > 0 && steps_done_ % settings_.eval_every == 0);
  if (!due || !task_.validation || !std::isfinite(metrics.loss)) return;
  try {
    metrics.validation = evaluate_validation_data();
    metrics.peak_bytes = peak_bytes_of_any_rank(job_.engine());
  } catch (const BadData& error) {
    writer_.add_metrics(metrics);
    writer_.save_and_fail(steps_done_, loop_->position(), error);
  } catch (const Diverged& error) {
    writer_.add_metrics(metrics);
    writer_.save_diverged(steps_done_, loop_->position(), error);
  }
}

void TrainingRun::announce_best(const RunWriter::Best& best) const {
  job_.log().info(
      fmt::format("the model is that of step {}, whose val_loss of {:.4f} is the lowest", best.step, best.loss));
  if (initial_validation_ && initial_validation_->loss < best.loss) {
    job_.log().warn(fmt::format("the starting weights had a lower val_loss still, {:.4f}. Try a lower --lr",
                                initial_validation_->loss));
  }
}

void TrainingRun::finish_trace() {
  const Profile profile = tracer_->finish();
  if (profile.steps == 0) return;
  for (const std::string& line : profile.describe()) job_.log().info(line);
  job_.log().info(fmt::format("the timeline is in {}, which Perfetto opens", options_.trace.string()));
}

}  // namespace fsdp::trainer
