// Reads what runs and checkpoints say of themselves.
#include "fsdp/tools.h"
#include "hub/download/snapshot.h"
#include "io/hub_cache.h"
#include "trainer/describe_run.h"
#include "trainer/run_folder.h"
#include "trainer/run_state.h"
#include "trainer/tools/find_checkpoint.h"

namespace fsdp {
namespace {

/// A base model whose snapshot is gone or incomplete, as on a new machine, goes by its name on the Hub again. The
/// trainer then downloads the same commit.
Arguments arguments_to_resume(const trainer::Recipe& recipe) {
  Arguments arguments = recipe.options;
  const auto weights = recipe.fixed.find(trainer::kStartingWeights);
  const bool pretrained = weights != recipe.fixed.end() && weights->second != trainer::kRandomWeights;
  if (!pretrained || !arguments.contains("--model")) return arguments;
  for (std::string& model : arguments.at("--model")) {
    const Path folder = model;
    const std::string name = name_of_snapshot(folder);
    if (name.empty()) continue;
    const hub::Snapshot snapshot(folder.parent_path().parent_path(), folder.filename());
    if (snapshot.first_missing(models::Needs::kWeights)) model = name;
  }
  return arguments;
}

std::vector<CheckpointContents::Array> list_section(const Manifest& manifest, std::string_view section) {
  std::vector<CheckpointContents::Array> arrays;
  for (const Manifest::Array& array : manifest.arrays) {
    if (!array.names.front().starts_with(section)) continue;
    arrays.push_back({array.names, array.dtype, array.shape});
    for (std::string& name : arrays.back().names) name.erase(0, name.starts_with(section) ? section.size() : 0);
  }
  return arrays;
}

}  // namespace

std::optional<SavedRun> read_saved_run(const Path& out) {
  const CheckpointSeries series = trainer::RunFolder::checkpoints(out);
  const std::vector<int64_t> steps = series.steps();
  if (const auto record = trainer::RunRecord::read(out); record && record->recipe) {
    return SavedRun{.origin = out / trainer::RunRecord::kFile,
                    .arguments = arguments_to_resume(*record->recipe),
                    .ranks = record->recipe->ranks,
                    .settings = record->recipe->free,
                    .has_saved = !steps.empty() || !record->model_files.empty()};
  }
  for (const int64_t step : std::vector(steps.rbegin(), steps.rend())) {
    try {
      return SavedRun{.origin = "the checkpoint",
                      .settings = trainer::RunState::options_in(Checkpoint::read_extra(series.committed(step))),
                      .has_saved = true};
    } catch (const DamagedCheckpoint&) {
      continue;  // Resuming will pass over it too, and say why.
    }
  }
  return std::nullopt;
}

CheckpointContents inspect_checkpoint(const Path& folder) {
  const Path found = trainer::find_checkpoint(folder);
  const Manifest manifest = Manifest::read(found);
  CheckpointContents contents{found,
                              manifest.step,
                              Manifest::kVersion,
                              list_section(manifest, kModelSection),
                              list_section(manifest, kOptimizerSection),
                              list_section(manifest, kBaseSection)};
  bool sound = true;
  for (int part = 0; part < std::ssize(manifest.parts); ++part) {
    contents.parts.push_back({part_name(part), manifest.parts[part].bytes});
    try {
      verify_part(found, manifest, part);
    } catch (const DamagedCheckpoint& damage) {
      contents.parts.back().damage = damage.what();
      sound = false;
    }
  }
  if (sound) contents.extra = Checkpoint::read_extra(found);
  return contents;
}

}  // namespace fsdp
