// Finds the files of a model that is given by name.
#include <nlohmann/json.hpp>

#include <set>

#include "fsdp/core/format.h"
#include "fsdp/models.h"
#include "hub/tokenizer_files.h"
#include "io/hub_cache.h"
#include "io/json.h"
#include "runtime/check.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"

namespace fsdp::models {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxConfigBytes = int64_t{16} << 20;
constexpr int64_t kMaxTokenizerFileBytes = int64_t{256} << 20;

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
ModelSource open_snapshot(const std::string& name, const Path& folder) {
  const auto whole = [](const Path& path) {
    std::error_code ignored;
    return fs::status(path, ignored).type() != fs::file_type::not_found;
  };
  const auto require_whole = [&](const Path& path, std::string_view advice = "") {
    require(whole(path), "the download of {} is incomplete: {} is missing. {}Finish it with: {}", name, path.string(),
            advice, download_command(name));
  };
  require_whole(folder / kConfigFile);
  if (whole(folder / kWeightsFile) || !whole(folder / kWeightsIndexFile)) {
    require_whole(folder / kWeightsFile,
                  "If the model comes without safetensors, load it in transformers and save it with save_pretrained. ");
    return {read_config(folder), folder, {folder / kWeightsFile}};
  }
  std::vector<Path> parts = read_weights_index(folder / kWeightsIndexFile);
  for (const Path& part : parts) require_whole(part);
  return {read_config(folder), folder, std::move(parts)};
}

ModelSource find_in_cache(const std::string& name) {
  const Path cache = hub_cache_folder();
  if (const std::optional<Path> snapshot = find_snapshot(cache, name)) {
    ModelSource source = open_snapshot(name, *snapshot);
    source.hub_name = name;
    return source;
  }
  // A bare name is more likely a mistyped preset than one of the Hub's few models without an owner.
  if (name.find('/') == std::string::npos) return ModelSource::preset(name);
  fail("the model {} is neither a folder nor in the Hugging Face cache, {}. Check the path, or download it with: {}",
       quote(name), cache.string(), download_command(name));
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

ModelSource ModelSource::find(const std::string& name) {
  const Path folder = name;
  if (present(folder / kConfigFile)) return {read_config(folder), folder, find_weights(folder)};
  if (find_preset(name)) return preset(name);
  if (!present(folder)) return is_hub_name(name) ? find_in_cache(name) : preset(name);
  require(
      !present(folder / "model" / kConfigFile),
      "{} is a run's folder. The last model that was finished there is {}, and fsdp export gives the newest weights",
      name, (folder / "model").string());
  fail("{} is not a model's folder, since there is no {} in it. Give the folder that has one", name, kConfigFile);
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
