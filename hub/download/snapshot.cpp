#include "hub/download/snapshot.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "hub/kept_files.h"
#include "hub/tokenizer_files.h"
#include "io/json.h"
#include "sharding/weight_files.h"
#include "sharding/weights_writer.h"

namespace fsdp::hub {
namespace {

using models::kChatTemplateFile;
using models::kConfigFile;
using models::kProcessorFiles;
using models::kTokenizerSettingsFile;

/// Nearly every language model has these, so the Hub is asked about a snapshot that lacks one.
constexpr std::array kUsualFiles{models::kGenerationFile, kTokenizerSettingsFile, models::kTokenizerFile};

bool shapes_tokens(const Path& name) {
  return name == models::kSpecialTokensFile || name == models::kAddedTokensFile || name == kChatTemplateFile ||
         (name.parent_path() == models::kMoreTemplatesFolder && name.extension() == ".jinja");
}

/// huggingface_hub keeps the list of a commit's files if it has downloaded them together.
std::optional<std::set<std::string>> read_tree(const Path& path) {
  constexpr int64_t kMaxTreeBytes = int64_t{64} << 20;
  if (!present(path)) return std::nullopt;
  try {
    const Json tree = read_json_object(path, kMaxTreeBytes);
    std::set<std::string> files;
    for (const auto& file : tree.at("files").items()) files.insert(file.key());
    return tree.at("format_version") == 1 ? std::optional(files) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;  // Only the user who downloaded them may read it.
  }
}

}  // namespace

Snapshot::Snapshot(Path repository, std::string commit)
    : repository_(std::move(repository)),
      commit_(std::move(commit)),
      folder_(repository_ / "snapshots" / commit_),
      listed_(read_tree(repository_ / "trees" / (commit_ + ".json"))) {}

bool Snapshot::has(const std::string& name) const {
  std::error_code unreadable;  // Reading such a file gives the better message.
  return std::filesystem::status(folder_ / name, unreadable).type() != std::filesystem::file_type::not_found;
}

bool Snapshot::lacks(const std::string& name) const {
  return !has(name) && (listed_ ? listed_->contains(name) : !present(absence_marker(name)));
}

std::vector<Path> Snapshot::weight_files() const {
  if (has(kWeightsFile) || !has(kWeightsIndexFile)) return {folder_ / kWeightsFile};
  return read_weights_index(folder_ / kWeightsIndexFile);
}

std::optional<Path> Snapshot::first_missing(Needs needs) const {
  if (needs == Needs::kTokenizer && has(models::kTokenizerFile)) return std::nullopt;
  if (!has(kConfigFile)) return folder_ / kConfigFile;
  if (needs != Needs::kWeights) return std::nullopt;
  for (const Path& file : weight_files()) {
    if (!has(file.filename())) return file;
  }
  return std::nullopt;
}

bool Snapshot::has_template_in_settings() const {
  return has(kTokenizerSettingsFile) &&
         File(folder_ / kTokenizerSettingsFile, File::Mode::kRead).map().text().find(R"("chat_template")") !=
             std::string_view::npos;
}

bool Snapshot::is_whole(Needs needs) const {
  if (first_missing(needs) || lacks(kConfigFile)) return false;
  const models::Config config = has(kConfigFile) ? models::read_config(folder_) : models::Config();
  if (needs == Needs::kConfig || models::is_image_model(config)) return true;
  const auto lacking = [&](const std::string& name) { return lacks(name); };
  if (std::ranges::any_of(kUsualFiles, lacking)) return false;
  if (needs == Needs::kWeights && config.has("vision_config") && lacks(kProcessorFiles.front())) return false;
  if (!listed_) return !lacks(kChatTemplateFile) || has_template_in_settings();
  return std::ranges::none_of(*listed_, [&](const std::string& name) { return shapes_tokens(name) && lacks(name); });
}

void Snapshot::learn(const std::set<std::string>& files) {
  listed_ = files;
  std::vector<std::string> names{kConfigFile, kChatTemplateFile, kProcessorFiles.front()};
  names.insert(names.end(), kUsualFiles.begin(), kUsualFiles.end());
  for (const std::string& name : names) {
    if (files.contains(name) || present(absence_marker(name))) continue;
    make_folder(absence_marker(name).parent_path());
    std::ignore = File(absence_marker(name), File::Mode::kCreate);
  }
}

std::vector<std::string> choose_small_files(const std::set<std::string>& files, Needs needs) {
  std::vector<std::string> chosen;
  if (needs == Needs::kConfig) return chosen;
  const auto add = [&](const auto& wanted) { std::ranges::copy_if(files, std::back_inserter(chosen), wanted); };
  const auto among = [](const auto& names) {
    return [&names](const std::string& name) { return std::ranges::find(names, name) != names.end(); };
  };
  if (needs == Needs::kWeights) {
    add([](const std::string& name) { return name == models::kCardFile || models::is_licence_file(name); });
    add(among(kProcessorFiles));
  }
  add(among(models::kOtherVocabularyFiles));
  add([](const std::string& name) { return shapes_tokens(name) && name != kChatTemplateFile; });
  add([](const std::string& name) { return name == kChatTemplateFile; });
  add(among(kUsualFiles));
  return chosen;
}

}  // namespace fsdp::hub
