#include "trainer/commands/resumed_options.h"

#include <iterator>
#include <sstream>

#include "runtime/check.h"
#include "trainer/run_folder.h"

namespace fsdp::trainer {
namespace {

bool has_value(const OptionValues& options, const std::string& name, const std::string& value) {
  const auto found = options.find(name);
  return found != options.end() && found->second == std::vector{value};
}

/// Copies those of `names` that `settings` has, spelt as options.
void inherit_settings(OptionValues& options, const RunState::Options& settings,
                      std::initializer_list<const char*> names) {
  for (const std::string name : names) {
    const auto found = settings.find(name);
    if (found == settings.end()) continue;
    std::istringstream words(found->second);
    options["--" + name].assign(std::istream_iterator<std::string>(words), {});
  }
}

/// The values that took effect are inherited too, since a default may depend on the job or change with a release.
void inherit_values_in_effect(OptionValues& options, const RunState::Options& free) {
  inherit_settings(options, free,
                   {"lr", "min-lr", "warmup", "schedule", "betas", "momentum", "weight-decay", "clip", "global-batch",
                    "keep", "random-crop", "random-flip"});
}

TrainOptions complete_options(const TrainOptions& options, OptionValues inherited, const std::string& origin) {
  // These would be refused for having no effect.
  inherited.erase(has_value(inherited, "--optimizer", "sgd") ? "--betas" : "--momentum");
  if (has_value(inherited, "--schedule", "constant")) inherited.erase("--min-lr");
  return parse_train_options(options.arguments, inherited, origin);
}

}  // namespace

TrainOptions resume_from_record(const TrainOptions& options, int ranks) {
  const std::optional<RunRecord> record = RunRecord::read(options.out);
  if (!record || !record->recipe) return options;
  const Recipe& recipe = *record->recipe;
  OptionValues inherited = recipe.options;
  const bool has_saved = !RunFolder::checkpoints(options.out).steps().empty() || !record->model_files.empty();
  // A run that has saved nothing may start again on another model, which its defaults must then follow.
  if (has_saved) inherit_values_in_effect(inherited, recipe.free);
  if (ranks != recipe.ranks) inherited.erase("--shard-size");  // It has to divide the number of ranks.
  return complete_options(options, std::move(inherited), (Path(options.out) / RunRecord::kFile).string());
}

TrainOptions resume_from_checkpoint(const TrainOptions& options, const RunState& saved) {
  OptionValues inherited;
  inherit_values_in_effect(inherited, saved.free);
  inherit_settings(inherited, saved.free,
                   {"steps", "seed", "no-shuffle", "val-fraction", "seq-len", "dropout", "optimizer", "image-size"});
  // Some are kept as descriptions: "sgd with momentum", "the model's" and "32x32".
  if (inherited.contains("--optimizer")) inherited["--optimizer"].resize(1);
  if (inherited["--dropout"].size() != 1) inherited.erase("--dropout");
  if (const auto size = inherited.extract("--image-size"); size && !size.mapped().empty()) {
    const std::string& both = size.mapped().front();
    const std::string side = both.substr(0, both.find('x'));
    if (both == fmt::format("{0}x{0}", side)) inherited["--image-size"] = {side};
  }
  // A count of steps of another size would be another length.
  const std::optional<int64_t> batch = options.step.global_batch;
  if (batch && !has_value(inherited, "--global-batch", std::to_string(*batch))) inherited.erase("--steps");
  return complete_options(options, std::move(inherited), "the checkpoint");
}

Recipe make_recipe(const TrainOptions& options, const models::ModelSource& source, const RunState& state, int ranks) {
  Recipe recipe{options.given, state.fixed, state.free, ranks};
  for (const char* name : {"--out", "--resume", "--overwrite", "--stop-after", "--trace"}) recipe.options.erase(name);
  // A name in the Hugging Face cache may come to mean a newer snapshot, so the folder is kept instead.
  if (!source.folder.empty()) recipe.options["--model"] = {std::filesystem::absolute(source.folder)};
  for (auto& [name, values] : recipe.options) {
    const bool paths = name == "--data" || name == "--val-data" || name == "--offload-dir";
    for (std::string& value : values) {
      if (paths || (name == "--chat-template" && present(value))) value = std::filesystem::absolute(value);
    }
  }
  return recipe;
}

}  // namespace fsdp::trainer
