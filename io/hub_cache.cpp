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

}  // namespace

bool is_hub_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && (slash == name.npos || is_name_part(name.substr(slash + 1)));
}

Path hub_cache_folder() {
  if (const auto cache = folder_from("HF_HUB_CACHE")) return *cache;
  if (const auto cache = folder_from("HUGGINGFACE_HUB_CACHE")) return *cache;
  if (const auto home = folder_from("HF_HOME")) return *home / "hub";
  return folder_from("XDG_CACHE_HOME").value_or(home_folder() / ".cache") / "huggingface" / "hub";
}

std::optional<Path> find_snapshot(const Path& cache, std::string_view name) {
  std::string flat(name);
  if (const size_t slash = flat.find('/'); slash != flat.npos) flat.replace(slash, 1, "--");
  const Path repository = cache / ("models--" + flat);
  const Path reference = repository / "refs" / "main";
  std::error_code error;
  if (std::filesystem::status(reference, error).type() == std::filesystem::file_type::not_found) return {};

  std::string commit = read_text(reference, kMaxReferenceBytes);
  std::erase_if(commit, [](unsigned char c) { return std::isspace(c) != 0; });
  require(is_name_part(commit), "{} names no commit. Write it again with: {}", reference.string(),
          download_command(name));
  return repository / "snapshots" / commit;
}

std::string download_command(std::string_view name) {
  // One pattern for .json, .jinja and .safetensors, because versions of hf disagree on how to give several.
  return fmt::format("hf download {} --include '*.[js]*'", name);
}

}  // namespace fsdp
