// Finds the files of a model that is given by name.
#include <nlohmann/json.hpp>

#include <set>

#include "fsdp/core/format.h"
#include "fsdp/models.h"
#include "hub/adapter.h"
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
  require(!present(folder / kAdapterConfigFile),
          "{} has an adapter beside a whole model, so it is unclear which is meant. Move {} and {} to a folder of "
          "their own",
          folder.string(), kAdapterConfigFile, kAdapterWeightsFile);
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

/// Returns what `find(name, commit)` does, or if `name` is an adapter's folder what it does for the base.
template <class Find>
ModelSource find_with_adapter(const std::string& name, const std::string& commit, const Find& find) {
  if (!Adapter::is_in(name)) return find(name, commit);
  auto adapter = std::make_shared<const Adapter>(Adapter::open(name));
  const Origin& base = adapter->base;
  try {
    require(!base.name.empty(), "it names none");
    const std::string known(present(base.name) ? base.name : trained_namesake(base.name).value_or(base.name));
    ModelSource source = find(known, base.commit);
    require(source.is_pretrained(), "{} has no weights", base.name);
    require(base.sample == 0 || source.weights.empty() || base.sample == source.origin().sample,
            "{} has other weights now than when the adapter was trained", base.name);
    source.adapter = std::move(adapter);
    return source;
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    fail(
        "the base of the adapter {} cannot be used: {}. To name another, set base_model_name_or_path and revision in "
        "its {}",
        name, error.what(), kAdapterConfigFile);
  }
}

/// Any training changes the result, and saving the same values in another dtype or in other files does not.
uint64_t sample_weights(const std::vector<Path>& paths) {
  constexpr int64_t kSampled = 256;
  Fingerprint fingerprint;
  for (const Path& path : paths) {
    const SafetensorsReader file(path);
    for (const auto& [name, tensor] : file.tensors()) {
      if (!is_compute_type(tensor.dtype)) continue;
      std::vector<float> values(std::min(tensor.shape.numel(), kSampled)), room(values.size());
      const Tensor stored = Tensor::borrow(room.data(), std::ssize(values), tensor.dtype);
      file.read(name, 0, stored);
      decode_now(Tensor::borrow(values), stored, format_of(tensor.dtype));
      fingerprint.add(0, Tensor::borrow(values));
    }
  }
  return fingerprint.sum();
}

ModelFiles read_tokenizer_files(const Path& folder) {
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
  return find_with_adapter(name, {}, [&](const std::string& model, const std::string& commit) {
    return find_base({model, commit}, options);
  });
}

ModelSource find_base(const Origin& base, const DownloadOptions& options) {
  if (!means_hub(base.name)) return find_locally(base.name);
  hub::Order order = order_alone(base.name, options);
  order.commit = base.commit;
  return open_snapshot(base.name, hub::fetch(order), options.needs);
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
  ModelFiles files = read_tokenizer_files(folder);
  if (!adapter || adapter->folder.empty()) return files;
  // An adapter may have been trained with other special tokens or another chat template than its base has.
  ModelFiles own = read_tokenizer_files(adapter->folder);
  if (own.contains(kTokenizerFile))
    std::erase_if(files, [](const auto& file) { return file.first != kGenerationFile; });
  own.merge(files);
  return own;
}

Origin ModelSource::origin() const {
  if (!is_pretrained() || folder.empty()) return {};
  const Path path = (fs::absolute(folder) / "").lexically_normal().parent_path();
  const uint64_t sample = sample_weights(weights);
  return hub_name.empty() ? Origin{path, "", sample} : Origin{hub_name, path.filename(), sample};
}

}  // namespace fsdp::models

fsdp::models::ModelSource fsdp::hub::find_together(const JobState& job, const std::string& name,
                                                   const models::DownloadOptions& options, const std::string& commit) {
  return models::find_with_adapter(name, commit, [&](const std::string& model, const std::string& wanted) {
    std::optional<Order> order;
    if (models::means_hub(model)) {
      order = models::order_in(job, model, options);
      order->commit = wanted;
      order->completes = wanted.empty();
    }
    const std::optional<Snapshot> snapshot = fetch_together(job, std::move(order));
    return snapshot ? models::open_snapshot(model, *snapshot, options.needs) : models::find_locally(model);
  });
}
