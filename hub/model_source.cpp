// Finds the files of a model that is given by name.
#include <nlohmann/json.hpp>

#include <set>

#include "fsdp/core/format.h"
#include "fsdp/models.h"
#include "hub/download/fetch.h"
#include "hub/tokenizer_files.h"
#include "io/hub_cache.h"
#include "io/json.h"
#include "runtime/check.h"
#include "sharding/job_state.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"

namespace fsdp::models {
namespace {

namespace fs = std::filesystem;

std::vector<Path> find_weights(const Path& folder) {
  require(
      !present(folder / "adapter_config.json"),
      "{} has an adapter, which transformers would apply and fsdp would not. Merge it with PEFT's merge_and_unload, "
      "or move adapter_config.json away",
      folder.string());
  if (std::vector<Path> files = weight_files_in(folder); !files.empty()) return files;
  // Weights that cannot be read must not be mistaken for none, which would mean training from scratch.
  const std::set<Path> other_formats{".safetensors", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf"};
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool weights = other_formats.contains(entry.path().extension()) ||
                         (name.find("model") != std::string::npos && name.ends_with(".bin")) ||
                         name.starts_with("pytorch_model") || name.starts_with(kWeightsFile);
    require(!weights, "{} has {} but no {}. Load the model in transformers and save it with save_pretrained",
            folder.string(), quote(name), kWeightsFile);
  }
  return {};
}

/// Unlike a folder, a snapshot never stands for random weights: loading a tokenizer is enough to cache a config.
ModelSource open_snapshot(const std::string& name, const hub::Snapshot& snapshot, Needs needs) {
  const bool has_weights = !snapshot.first_missing(Needs::kWeights);
  return {.config = snapshot.has(kConfigFile) ? read_config(snapshot.folder()) : Config(),
          .folder = snapshot.folder(),
          .weights = has_weights ? snapshot.weight_files() : std::vector<Path>(),
          .hub_name = name,
          .weights_left_on_hub = !has_weights,
          .incomplete = !snapshot.is_whole(std::max(needs, Needs::kTokenizer))};
}

bool means_hub(const std::string& name) {
  const Path path = name;
  if (present(path) || find_preset(name) || !is_hub_name(name)) return false;
  // A bare name is more likely a mistyped preset than one of the Hub's few models without an owner. And run/model, of
  // a run that has not finished, must not turn into a stranger's model.
  return path.has_parent_path() ? !present(path.parent_path() / "fsdp-run.json") : cached_commit(name).has_value();
}

ModelSource find_locally(const std::string& name) {
  const Path folder = name;
  if (present(folder / kConfigFile))
    return {read_config(folder), folder, find_weights(folder), name_of_snapshot(folder)};
  if (find_preset(name) || !present(folder)) return ModelSource::preset(name);
  require(
      !present(folder / "model" / kConfigFile),
      "{} is a run's folder. The last model that was finished there is {}, and fsdp export gives the newest weights",
      name, (folder / "model").string());
  require(folder.extension() != ".gguf",
          "{} is a GGUF file, which fsdp writes but does not read. Run it with llama.cpp, or give the folder that it "
          "came from",
          name);
  fail("{} is not a model's folder, since there is no {} in it. Give the folder that has one", name, kConfigFile);
}

hub::Order order_alone(const std::string& name, const DownloadOptions& options) {
  return {.name = name, .options = options, .log = Logger::to(options.log, 0)};
}

hub::Order order_in(const JobState& job, const std::string& name, const DownloadOptions& options) {
  hub::Order order{.name = name, .options = options, .log = job.log()};
  if (options.log) order.log = Logger::to(options.log, job.topology().rank);
  if (!options.listener) order.options.listener = job.download_listener;
  return order;
}

hub::Order as_update(hub::Order order) {
  const std::string& name = order.name;
  if (const std::optional<std::string_view> trained = trained_namesake(name)) {
    fail("{} is a preset, with random weights. For the trained model, run: {}", name, download_command(*trained));
  }
  require(!find_preset(name), "{} is a preset, which needs no download. Give it to --model as it is", name);
  require(is_hub_name(name), "{} is not the name of a model on the Hugging Face Hub. Give it as OWNER/NAME",
          quote(name));
  order.updates = true;
  return order;
}

}  // namespace

Config read_config(const Path& folder) {
  return Config::parse(read_json_object(folder / kConfigFile, kMaxConfigBytes).dump(), folder / kConfigFile);
}

ModelSource ModelSource::preset(std::string_view name) {
  if (std::optional<Config> config = find_preset(name)) return {.config = std::move(*config)};
  fail(
      "the model {} is neither a folder nor a preset. Check the path, give the OWNER/NAME of a Hugging Face model, or "
      "choose from {}",
      quote(name), format_list(preset_names()));
}

ModelSource ModelSource::find(const std::string& name, const DownloadOptions& options) {
  return means_hub(name) ? open_snapshot(name, hub::fetch(order_alone(name, options)), options.needs)
                         : find_locally(name);
}

ModelSource ModelSource::find(Job& job, const std::string& name, const DownloadOptions& options) {
  return hub::find_together(JobAccess::state(job), name, options);
}

Path download(const std::string& name, const DownloadOptions& options) {
  return hub::fetch(as_update(order_alone(name, options))).folder();
}

Path download(Job& job, const std::string& name, const DownloadOptions& options) {
  const JobState& state = JobAccess::state(job);
  return hub::fetch_together(state, as_update(order_in(state, name, options))).value().folder();
}

void require_supported(const Config& config) {
  if (is_image_model(config)) {
    ImageConfig::read(config);
  } else {
    make_language_model(config);
  }
}

ModelFiles ModelSource::tokenizer_files() const {
  if (folder.empty()) return {};
  std::vector<Path> names{kTokenizerFile,    kTokenizerSettingsFile, kSpecialTokensFile,
                          kChatTemplateFile, kGenerationFile,        kAddedTokensFile};
  names.insert(names.end(), kOtherVocabularyFiles.begin(), kOtherVocabularyFiles.end());
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder / kMoreTemplatesFolder, absent)) {
    if (entry.path().extension() == ".jinja") names.push_back(kMoreTemplatesFolder / entry.path().filename());
  }
  ModelFiles files;
  for (const Path& name : names) {
    // A dangling link is a download that is incomplete, and must not pass for a model that reads bytes.
    if (!fs::exists(fs::symlink_status(folder / name, absent))) continue;
    const File file(folder / name, File::Mode::kRead);
    require(file.size() <= kMaxTokenizerFileBytes,
            "{} is past the limit of {} for a tokenizer's file. Check that it is the right one", file.path().string(),
            format_bytes(kMaxTokenizerFileBytes));
    files.emplace(name, file.map().text());
  }
  return files;
}

}  // namespace fsdp::models

fsdp::models::ModelSource fsdp::hub::find_together(const JobState& job, const std::string& name,
                                                   const models::DownloadOptions& options, const std::string& commit) {
  std::optional<Order> order;
  if (models::means_hub(name)) {
    order = models::order_in(job, name, options);
    order->commit = commit;
    order->completes = commit.empty();
  }
  const std::optional<Snapshot> snapshot = fetch_together(job, std::move(order));
  return snapshot ? models::open_snapshot(name, *snapshot, options.needs) : models::find_locally(name);
}
