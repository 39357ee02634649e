#include "data/cache_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <random>

#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftExtension = ".partial";

/// Returns nothing if the entry is not there, as when another job has just evicted it.
std::optional<File> try_to_open(const Path& path, File::Mode mode) {
  try {
    return File(path, mode);
  } catch (const Error&) {
    return {};
  }
}

File create_draft(const Path& entry) {
  make_folder(entry.parent_path());
  return {fmt::format("{}.{:08x}{}", entry.string(), std::random_device()(), kDraftExtension), File::Mode::kCreate};
}

}  // namespace

Path default_cache_folder() {
  using Place = std::pair<const char*, const char*>;
  for (const auto& [variable, within] :
       {Place{"FSDP_CACHE", "tokens"}, Place{"XDG_CACHE_HOME", "fsdp/tokens"}, Place{"HOME", ".cache/fsdp/tokens"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return Path(root) / within;
  }
  return {};
}

int64_t default_cache_limit() {
  const char* text = std::getenv("FSDP_CACHE_LIMIT");
  if (text == nullptr || *text == '\0') return kDefaultCacheBytes;
  const std::optional<int64_t> bytes = parse_bytes(text);
  require(bytes.has_value(), "FSDP_CACHE_LIMIT is {}. Set it to a size such as 200GiB or 500MB, or unset it",
          quote(text));
  return *bytes;
}

std::optional<SharedBytes> open_entry(const Path& path) {
  const std::optional<File> file = try_to_open(path, File::Mode::kRead);
  if (!file || !file->try_lock_shared()) return {};
  const SharedBytes entry(file->map());
  uint64_t checksum = 0;
  if (entry.size() < sizeof checksum) return {};
  SharedBytes contents = entry.slice(0, entry.size() - sizeof checksum);
  std::memcpy(&checksum, entry.bytes().data() + contents.size(), sizeof checksum);
  if (checksum != derive_key(0, contents.text())) return {};
  // Many file systems do not keep the time of access by themselves.
  const std::array<timespec, 2> accessed_now{{{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}}};
  utimensat(AT_FDCWD, path.c_str(), accessed_now.data(), 0);
  return contents;
}

Draft::Draft(const Path& entry) : entry_(entry), file_(create_draft(entry)) { file_.try_lock_shared(); }

Draft::~Draft() {
  std::error_code ignored;
  fs::remove(file_.path(), ignored);
}

void Draft::commit() {
  const uint64_t checksum = derive_key(0, file_.map().text());
  file_.write(file_.size(), std::as_bytes(std::span(&checksum, 1)));
  file_.sync();
  rival_ = open_entry(entry_);
  if (!rival_) fsdp::commit(file_.path(), entry_);
}

bool remove_unless_used(const Path& entry) {
  const std::optional<File> file = try_to_open(entry, File::Mode::kUpdate);
  std::error_code ignored;
  return file && file->try_lock() && fs::remove(entry, ignored);
}

int64_t trim_cache(const Path& folder, int64_t limit_bytes) {
  constexpr time_t kAbandonedAfterSeconds = 3600;
  struct Entry {
    std::pair<time_t, int64_t> used_at;
    int64_t bytes;
    Path path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator(); next.increment(error)) {
    struct stat status {};
    if (stat(next->path().c_str(), &status) != 0) continue;
    const std::string extension = next->path().extension();
    if (extension == kTokensExtension) {
      entries.push_back({{status.st_atim.tv_sec, status.st_atim.tv_nsec}, status.st_size, next->path()});
      total += status.st_size;
    } else if (extension == kDraftExtension || extension == kConvertedExtension) {
      if (status.st_mtime < std::time(nullptr) - kAbandonedAfterSeconds) remove_unless_used(next->path());
    }
  }
  std::ranges::sort(entries, {}, &Entry::used_at);
  for (const Entry& entry : entries) {
    if (total > limit_bytes && remove_unless_used(entry.path)) total -= entry.bytes;
  }
  return total;
}

}  // namespace fsdp::data
