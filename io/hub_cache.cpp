#include "io/hub_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "io/text.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

constexpr size_t kMaxPartLength = 96;
constexpr int64_t kMaxReferenceBytes = 1024;
constexpr std::string_view kModelPrefix = "models--";

bool is_name_part(std::string_view part) {
  const auto inner = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !part.empty() && part.size() <= kMaxPartLength && inner(part.front()) && inner(part.back()) &&
         std::ranges::all_of(part, [&](char c) { return inner(c) || c == '-' || c == '.'; });
}

Path home_folder() {
  if (const char* home = std::getenv("HOME"); home != nullptr && *home != '\0') return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

/// A leading ~ is expanded, since a Dockerfile or a job's script may set it with no shell to do that.
std::optional<Path> folder_from(const char* variable) {
  const char* set = std::getenv(variable);
  const std::string_view value = set != nullptr ? set : "";
  if (value.empty()) return {};
  if (value == "~" || value.starts_with("~/")) return home_folder().concat(value.substr(1));
  return value;
}

Path hub_home() {
  if (const auto home = folder_from("HF_HOME")) return *home;
  return folder_from("XDG_CACHE_HOME").value_or(home_folder() / ".cache") / "huggingface";
}

}  // namespace

bool is_hub_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && (slash == name.npos || is_name_part(name.substr(slash + 1)));
}

Path hub_cache_folder() {
  if (const auto cache = folder_from("HF_HUB_CACHE")) return *cache;
  if (const auto cache = folder_from("HUGGINGFACE_HUB_CACHE")) return *cache;
  return hub_home() / "hub";
}

Path hub_token_file() { return folder_from("HF_TOKEN_PATH").value_or(hub_home() / "token"); }

Path repository_folder(std::string_view name) {
  std::string flat(name);
  if (const size_t slash = flat.find('/'); slash != flat.npos) flat.replace(slash, 1, "--");
  return hub_cache_folder() / flat.insert(0, kModelPrefix);
}

std::optional<std::string> cached_commit(std::string_view name) {
  const Path reference = repository_folder(name) / "refs" / "main";
  std::error_code error;
  if (std::filesystem::status(reference, error).type() == std::filesystem::file_type::not_found) return {};
  std::string commit = read_text(reference, kMaxReferenceBytes);
  std::erase_if(commit, [](unsigned char c) { return std::isspace(c) != 0; });
  return is_name_part(commit) ? std::optional(commit) : std::nullopt;
}

std::string name_of_snapshot(const Path& folder) {
  const Path snapshots = (absolute(folder) / "").lexically_normal().parent_path().parent_path();
  std::string name = snapshots.parent_path().filename();
  if (snapshots.filename() != "snapshots" || !name.starts_with(kModelPrefix)) return {};
  name.erase(0, kModelPrefix.size());
  if (const size_t dashes = name.find("--"); dashes != name.npos) name.erase(dashes, 1)[dashes] = '/';
  return is_hub_name(name) ? name : "";
}

std::string download_command(std::string_view name) { return fmt::format("fsdp download {}", name); }

}  // namespace fsdp
