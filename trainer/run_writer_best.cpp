// --keep-best. The weights of the best step so far are a checkpoint in a series of their own, so they survive a kill
// and load on any number of ranks.
#include <algorithm>
#include <charconv>

#include "runtime/check.h"
#include "trainer/run_writer.h"

namespace fsdp::trainer {

/// A loss on other validation data cannot be compared, so such a step is forgotten.
void RunWriter::find_earlier_best() {
  const auto validation_data = [](const RunState::Options& options) {
    return options.contains(kValidationData) ? options.at(kValidationData) : "";
  };
  const CheckpointSeries series = RunFolder::best(options_.out);
  Best found;
  on_folder("the best step is found", [&] {
    for (const int64_t step : series.steps()) {
      ExtraState extra = Checkpoint::read_extra(series.committed(step));
      const std::string& text = extra[kBestLoss];
      double loss = 0;
      if (std::from_chars(text.data(), text.data() + text.size(), loss).ec != std::errc()) continue;
      if (validation_data(RunState::options_in(extra)) != validation_data(run_.state.free)) continue;
      if (found.step == 0 || loss < found.loss) found = {step, loss};
    }
  });
  job_.host().broadcast(Tensor::borrow(&found, sizeof found, DType::kUInt8), 0, "the best step").wait();
  if (found.step > 0) best_ = found;
}

/// After a kill the run goes back to its newest checkpoint, so the step that was the best by then stays too.
void RunWriter::remove_superseded_best() {
  const auto remove = [&] {
    const CheckpointSeries series = RunFolder::best(options_.out);
    const std::vector<int64_t> saved = series_.steps(), steps = series.steps();
    const auto later = std::ranges::upper_bound(steps, saved.empty() ? 0 : saved.back());
    for (auto step = steps.begin(); step != steps.end(); ++step) {
      if (*step != best_->step && step + 1 != later) series.remove(*step);
    }
  };
  const std::optional<std::string> earlier_failure = save_failure_;
  survive([&] { on_folder("superseded weights are removed", remove); });
  save_failure_ = earlier_failure;
}

void RunWriter::keep_if_best(const Best& candidate, const Position& position) {
  if (best_ && candidate.loss >= best_->loss) return;
  // A checkpoint makes the folder this run's, so that the best step is never taken for another run's.
  if (saved_step_ == 0 || overwrites_) save(candidate.step, position, false);
  finish_save();
  const std::optional<std::string> earlier_failure = save_failure_;
  if (overwrites_) return;

  const CheckpointSeries series = RunFolder::best(options_.out);
  start_save(series, candidate.step, position, false, candidate.loss);
  finish_save();
  if (!save_failure_) {
    best_ = candidate;
    remove_superseded_best();
  }
  save_failure_ = earlier_failure;
}

/// Returns whether the model has gone back to an earlier step's weights.
bool RunWriter::restore_best() {
  if (!best_) return false;
  remove_superseded_best();
  if (best_->step == run_.steps) return false;
  Checkpoint(RunFolder::best(options_.out).committed(best_->step), job_.host()).load(job_.engine(), nullptr);
  return true;
}

}  // namespace fsdp::trainer
