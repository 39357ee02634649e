#include "hub/kept_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <sstream>

#include "fsdp/core/format.h"
#include "fsdp/models.h"
#include "io/text.h"
#include "runtime/check.h"

namespace fsdp::models {
namespace {

constexpr std::string_view kOwnTag = "tags:\n- fsdp.cpp\n";

/// Returns the lines of the card's YAML front matter that belong to these keys. They are copied and not parsed, so a
/// value means in the new card just what it did in the old one.
std::string copy_entries(std::string_view card, std::initializer_list<std::string_view> keys) {
  std::string text;
  try {
    decode_text(card, kCardFile, [&](std::string_view piece) { text += piece; });
  } catch (const Error&) {
    return {};  // The Hub could not read such a card either.
  }
  std::istringstream lines(text);
  std::string line, copied;
  const auto is_fence = [&] { return line.starts_with("---") && line.find_first_not_of(" \t", 3) == line.npos; };
  if (!std::getline(lines >> std::ws, line) || !is_fence()) return {};
  for (bool wanted = false; std::getline(lines, line);) {
    if (is_fence()) return copied;
    if (line.empty() || line.starts_with('#')) continue;
    if (!line.starts_with(' ') && !line.starts_with("- ")) {
      wanted = std::ranges::find(keys, line.substr(0, line.find_first_of(" :"))) != keys.end();
    }
    if (wanted) copied += line + '\n';
  }
  return {};
}

}  // namespace

bool is_licence_file(const std::string& name) {
  // In other cases than capitals only a text file counts, since a folder may also hold data such as notices.jsonl.
  const auto matches = [&](const std::string& pattern, int flags) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME | flags) == 0;
  };
  return std::ranges::any_of(std::array{"LICEN[CS]E", "MODEL_LICEN[CS]E", "NOTICE", "USE_POLICY", "COPYING"},
                             [&](const std::string& stem) {
                               return matches(stem + "*", 0) || matches(stem, FNM_CASEFOLD) ||
                                      matches(stem + ".txt", FNM_CASEFOLD) || matches(stem + ".md", FNM_CASEFOLD);
                             });
}

bool is_kept_file(const std::string& name) {
  return name == kCardFile || name == kTrainingFile || is_licence_file(name) ||
         std::ranges::find(kProcessorFiles, name) != kProcessorFiles.end();
}

ModelFiles read_kept_files(const Path& folder) {
  ModelFiles files;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    if (!is_kept_file(entry.path().filename()) || !entry.is_regular_file(absent)) continue;
    const File file(entry.path(), File::Mode::kRead);
    require(file.size() <= kMaxKeptFileBytes,
            "{} is past the limit of {} for a file that an export keeps. Move it out of the model's folder",
            file.path().string(), format_bytes(kMaxKeptFileBytes));
    files.emplace(entry.path().filename(), file.map().text());
  }
  return files;
}

std::string make_card(std::string_view base_card, const std::string& hub_name) {
  // The Hub takes only its own names as a base. An export of ours passes on its base, which is then still an ancestor.
  std::string base = is_own_card(base_card) ? copy_entries(base_card, {"base_model"}) : "";
  if (hub_name.find('/') != hub_name.npos) base = fmt::format("base_model: {}\n", hub_name);
  return fmt::format("---\n{}{}{}---\n\nThis model was trained with fsdp.cpp.\n", base,
                     copy_entries(base_card, {"license", "license_name", "license_link"}), kOwnTag);
}

bool is_own_card(std::string_view card) { return copy_entries(card, {"tags"}) == kOwnTag; }

ModelFiles ModelSource::kept_files() const {
  if (folder.empty()) return {};
  ModelFiles files = read_kept_files(folder);
  files.erase(kTrainingFile);
  if (is_image_model(config)) {
    for (const char* name : kProcessorFiles) files.erase(name);  // An export's config has its preprocessing.
  }
  files[kCardFile] = make_card(files[kCardFile], hub_name);
  return files;
}

}  // namespace fsdp::models
