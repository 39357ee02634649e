#include "trainer/model_card.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "hub/kept_files.h"
#include "io/hub_cache.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

using models::kCardFile;
using models::kTrainingFile;

std::string last_part(const Path& path) { return (absolute(path) / "").lexically_normal().parent_path().filename(); }

std::string as_file(const Json& record) { return record.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

Json record_run(const RunState& state, const DeclaredModel& declared, const TrainOptions& options) {
  RunState::Options settings = state.fixed;
  settings.insert(state.free.begin(), state.free.end());
  for (const char* of_the_job : {"threads", "keep"}) settings.erase(of_the_job);
  Json record{{"trainer", "fsdp.cpp"}, {"settings", settings}};

  const models::ModelSource& source = declared.source;
  if (!source.hub_name.empty()) {
    record["base_model"] = source.hub_name;
    record["base_commit"] = last_part(source.folder);
  } else if (!source.config.empty()) {
    record["base_model"] = source.folder.empty() ? declared.name : last_part(source.folder);
  }
  if (!options.freeze.empty()) record["freeze"] = options.freeze;
  for (const auto& [option, key] : {std::pair("--data", "data"), std::pair("--val-data", "val_data")}) {
    if (!options.arguments.contains(option)) continue;
    for (const std::string& path : options.arguments.at(option)) {
      if (!path.empty()) record[key].push_back(last_part(path));
    }
  }
  return record;
}

/// transformers caches a model without its licence, and such a snapshot is used without a request.
void mention_missing_licence(const models::ModelSource& source, const ModelFiles& kept, const Logger& log) {
  if (source.hub_name.empty() || present(source.folder / kCardFile)) return;
  if (std::ranges::any_of(kept, [](const auto& file) { return models::is_licence_file(file.first); })) return;
  log.info(fmt::format("the cache has no licence for {}, so the export names none. If it has one, get it with: {}",
                       source.hub_name, download_command(source.hub_name)));
}

}  // namespace

void add_provenance(RunState& state, const DeclaredModel& declared, const TrainOptions& options, const Logger& log) {
  ModelFiles kept = declared.source.kept_files();
  mention_missing_licence(declared.source, kept, log);
  const auto chat_template = state.fixed.find("chat-template");
  if (chat_template != state.fixed.end() && chat_template->second != "the model's") {
    kept.erase(models::kProcessorTemplateFile);  // A processor would prefer it to the one that was trained with.
  }
  state.files.merge(kept);
  // Users' text goes into the JSON alone, where it cannot become markup. A program's own card stays as it is.
  std::string& card = state.files.try_emplace(kCardFile, models::make_card("", "")).first->second;
  if (models::is_own_card(card)) card += fmt::format("[{0}]({0}) has the settings of its run.\n", kTrainingFile);
  state.files[kTrainingFile] = as_file(record_run(state, declared, options));
}

ModelFiles at_step(ModelFiles files, int64_t step) {
  if (const auto file = files.find(kTrainingFile); file != files.end()) {
    Json record = parse_json_object(file->second, kTrainingFile);
    record["step"] = step;
    file->second = as_file(record);
  }
  return files;
}

}  // namespace fsdp::trainer
