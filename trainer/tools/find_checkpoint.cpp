#include "trainer/tools/find_checkpoint.h"

#include <algorithm>

#include "runtime/check.h"
#include "trainer/run_folder.h"
#include "trainer/run_state.h"

namespace fsdp::trainer {
namespace {

/// A folder in which a run has diverged is free for another run, and keeps the state that diverged.
bool is_of_recorded_run(const Path& checkpoint, const Path& run) {
  const std::optional<Recipe> recipe = RunRecord::read_or_infer(run).recipe;
  if (!recipe) return true;
  const RunState::Options saved = RunState::options_in(Checkpoint(checkpoint).extra());
  return std::ranges::includes(saved, recipe->fixed);
}

}  // namespace

Path find_checkpoint(const Path& given) {
  namespace fs = std::filesystem;
  std::error_code unreadable;
  require(fs::is_directory(given, unreadable),
          "{} is not a folder. Give a checkpoint, such as run/checkpoints/step-100", given.string());
  if (fs::exists(given / kManifestFile, unreadable) || fs::exists(given / part_name(0), unreadable)) return given;
  for (const CheckpointSeries& series :
       {CheckpointSeries(given), RunFolder::checkpoints(given), RunFolder::diverged(given)}) {
    const std::vector<int64_t> steps = series.steps();
    if (steps.empty()) continue;
    series.check_name(steps.back(), Manifest::read(series.committed(steps.back())));
    const Path newest = series.committed(steps.back());
    if (series.folder() != RunFolder::diverged(given).folder() || is_of_recorded_run(newest, given)) return newest;
  }
  fail("{} is not a checkpoint, as it has no {}, and it holds none. fsdp train saves them with --save-every",
       given.string(), kManifestFile);
}

}  // namespace fsdp::trainer
