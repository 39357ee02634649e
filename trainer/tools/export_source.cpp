#include "trainer/tools/export_source.h"

#include "hub/kept_files.h"
#include "runtime/check.h"
#include "sharding/weight_files.h"
#include "trainer/model_card.h"
#include "trainer/run_folder.h"
#include "trainer/run_state.h"
#include "trainer/tools/find_checkpoint.h"
#include "trainer/tools/merged_model.h"

namespace fsdp::trainer {
namespace {

/// The model that `given` is, or that of a run which has no checkpoint as recent. A checkpoint is preferred, since it
/// has the fp32 master weights whatever the model's dtype.
std::optional<Path> find_finished_model(const Path& given) {
  if (present(given / kWeightsFile) || present(given / kWeightsIndexFile)) return given;
  if (present(given / models::kConfigFile) && !weight_files_in(given).empty()) return given;
  if (list_model_files(RunFolder::model(given)).empty()) return std::nullopt;
  const RunRecord record = RunRecord::read_or_infer(given);
  const bool lost_best =
      record.recipe && record.recipe->free.contains(kKeepBest) && RunFolder::best(given).steps().empty();
  if (lost_best && record.has_weights(given)) return RunFolder::model(given);
  const std::vector<int64_t> steps = RunFolder::checkpoints(given).steps();
  if (!steps.empty() && (!record.has_weights(given) || steps.back() >= record.finished_step().value_or(0))) {
    return std::nullopt;
  }
  return RunFolder::model(given);
}

ModelFiles read_files_beside_weights(const Path& model) {
  ModelFiles files = models::read_kept_files(model);
  for (const auto& [name, bytes] : list_model_files(model)) {
    if (!names_weights(name)) files[name] = File(model / name, File::Mode::kRead).map().text();
  }
  return files;
}

/// Returns the best step's checkpoint, if `given` is a run whose model that is, or is to be.
std::optional<Path> find_best_step(const Path& given) {
  const CheckpointSeries series = RunFolder::best(given);
  if (series.steps().empty()) return std::nullopt;
  const std::optional<Recipe> recipe = RunRecord::read_or_infer(given).recipe;
  return recipe && recipe->free.contains(kKeepBest) ? std::optional(series.committed(series.steps().back()))
                                                    : std::nullopt;
}

}  // namespace

ExportSource ExportSource::locate(const Path& given) {
  if (models::Adapter::is_in(given))
    return {given, std::nullopt, read_files_beside_weights(given), models::Adapter::open(given)};
  if (const std::optional<Path> model = find_finished_model(given)) {
    require(!weight_files_in(*model).empty(), "{} has no weights. fsdp train --resume writes them again",
            model->string());
    return {*model, std::nullopt, read_files_beside_weights(*model)};
  }
  const std::optional<Path> best = find_best_step(given);
  const Path path = best ? *best : find_checkpoint(given);
  Checkpoint checkpoint(path);
  ModelFiles files = at_step(RunState::files_in(checkpoint.extra()), checkpoint.step());
  // A finished run's model/ may have been given a chat template, say, which a run without checkpoints would export.
  const std::optional<int64_t> finished = RunRecord::read_or_infer(given).finished_step();
  if (finished && (best || finished == checkpoint.step())) {
    for (auto& [name, contents] : read_files_beside_weights(RunFolder::model(given))) files[name] = std::move(contents);
  }
  std::optional<models::Adapter> adapter = find_adapter(checkpoint);
  std::shared_ptr<const StateSource> weights = checkpoint.model();
  return {path, std::move(checkpoint), std::move(files), std::move(adapter), std::move(weights)};
}

ExportSource ExportSource::open(const Path& given) {
  ExportSource source = locate(given);
  if (!source.adapter) return source;
  if (!source.checkpoint) {
    std::tie(source.weights, source.files) = merge(source.path);
    return source;
  }
  const auto text = source.files.find(models::kConfigFile);
  const models::Config config = text != source.files.end()
                                    ? models::Config::parse(text->second, "the config in " + source.path.string())
                                    : models::Config();
  require(!config.empty() && !models::is_image_model(config),
          "only the adapter of a language model can be merged from a checkpoint. Export the finished run's model/, or "
          "add --adapter");
  source.weights = merge(*source.checkpoint, *source.adapter, config);
  return source;
}

void ExportSource::report(std::string_view dtype, const Path& out, const Logger& log) const {
  if (checkpoint && !adapter && !files.contains(models::kConfigFile)) {
    log.warn("the checkpoint holds no config.json, so the export has only the weights");
  }
  if (checkpoint && path.parent_path() == RunFolder::diverged(path.parent_path().parent_path()).folder()) {
    log.warn("the run diverged, and these are its weights before the step that was not finite. Evaluate them first");
  }
  const std::string what = checkpoint ? fmt::format("step {}", checkpoint->step()) : path.string();
  log.info(fmt::format("exported {} as {} to {}", what, dtype, out.string()));
}

}  // namespace fsdp::trainer
