#include "hub/download/cache_writer.h"

#include <unistd.h>

#include "fsdp/core/format.h"
#include "io/hub_cache.h"
#include "runtime/check.h"

namespace fsdp::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOtherCache = "HF_HUB_CACHE sets the place of the Hugging Face cache";

/// An error in writing tells the user to choose another place. This adds how.
template <class Action>
decltype(auto) writing(const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    fail("{}. {}", error.what(), kOtherCache);
  }
}

/// Returns nothing if the file is missing.
std::optional<int64_t> size_of_file(const Path& path) {
  std::error_code missing;
  const uintmax_t bytes = fs::file_size(path, missing);
  return missing ? std::nullopt : std::optional(static_cast<int64_t>(bytes));
}

}  // namespace

CacheWriter::CacheWriter(std::string model, Logger log, std::function<void()> poll,
                         const std::function<bool()>& is_done)
    : model_(std::move(model)),
      log_(std::move(log)),
      poll_(std::move(poll)),
      repository_(repository_folder(model_)),
      lock_(lock("fsdp", is_done)) {}

File CacheWriter::lock(const std::string& name, const std::function<bool()>& is_done) const {
  constexpr int kTriesPerSecond = 10, kSecondsPerLine = 60;
  const Path path = repository_.parent_path() / ".locks" / repository_.filename() / (name + ".lock");
  File file = writing([&] {
    make_folder(path.parent_path());
    const bool is_anothers = present(path) && access(path.c_str(), W_OK) != 0;  // Users may share a cache.
    return File(path, is_anothers ? File::Mode::kRead : File::Mode::kCreate);
  });
  for (int64_t tries = 0; !file.try_lock() && !is_done(); ++tries) {
    if (tries % (kTriesPerSecond * kSecondsPerLine) == 0) {
      log_.info(
          fmt::format("waiting for another process, which is downloading {} and holds {}", model_, path.string()));
    }
    sleep_polling(1.0 / kTriesPerSecond, poll_);
  }
  return file;
}

void CacheWriter::learn(Snapshot& snapshot, const Listing& listing) const {
  writing([&] { snapshot.learn(listing.files); });
}

void CacheWriter::set_main(const std::string& commit) const {
  writing([&] {
    const Path next = repository_ / fmt::format("main.{}.incomplete", getpid());  // Any file in refs/ is a branch.
    make_folder(repository_ / "refs");
    write_file(next, commit);
    fsdp::commit(next, repository_ / "refs" / "main");
  });
}

bool CacheWriter::has_blob(const RemoteFile& file) const { return size_of_file(blob(file)) == file.bytes; }

int64_t CacheWriter::held_bytes(const RemoteFile& file) const {
  return has_blob(file) ? file.bytes : std::min(size_of_file(draft(file)).value_or(0), file.bytes);
}

void CacheWriter::require_room(int64_t bytes) const {
  std::error_code unknown;
  const fs::space_info space = fs::space(repository_, unknown);
  require(unknown || space.capacity == 0 || static_cast<uintmax_t>(bytes) <= space.available,
          "it needs {} more in {}, where {} is free. Free some space, or choose another place. {}", format_bytes(bytes),
          repository_.parent_path().string(), format_bytes(static_cast<int64_t>(space.available)), kOtherCache);
}

/// The draft is never truncated, and each piece goes to its own offset. So where a file system has no locks between
/// hosts, two writers still leave the right bytes.
bool CacheWriter::try_download(RemoteModel& remote, const RemoteFile& file,
                               const std::function<void(int64_t)>& report) const {
  const Path path = draft(file);
  const File growing = writing([&] {
    make_folder(path.parent_path());
    if (present(path) && access(path.c_str(), W_OK) != 0) fs::remove(path);  // Another user began it.
    return File(path, present(path) ? File::Mode::kUpdate : File::Mode::kCreate);
  });
  remote.transfer(file, growing, [&](int64_t offset, std::string_view piece) {
    writing([&] { growing.write(offset, std::as_bytes(std::span(piece))); });
    if (report) report(offset + std::ssize(piece));
  });
  const bool sound = remote.verify(file, growing);
  writing([&] {
    if (sound && !has_blob(file)) commit(path, blob(file));
    fs::remove(path);
  });
  return sound;
}

void CacheWriter::link(const RemoteFile& file) const {
  const Path path = repository_ / "snapshots" / file.commit / file.name;
  make_folder(path.parent_path());
  fs::remove(path);  // Its blob was gone or cut short.
  std::error_code error;
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), path, error);
  require(!error || error == std::errc::file_exists, "cannot make the link {}: {}. Choose another place", path.string(),
          error.message());
}

void CacheWriter::add(RemoteModel& remote, const RemoteFile& file, const std::function<void(int64_t)>& report) const {
  constexpr int kMaxDownloads = 3;
  const File blob_lock = lock(file.etag, [&] { return has_blob(file); });  // huggingface_hub takes this one too.
  for (int downloads = 1; !has_blob(file) && !try_download(remote, file, report); ++downloads) {
    require(downloads < kMaxDownloads,
            "{} came {} times with a wrong checksum. Check HF_ENDPOINT and your proxy, or try again later", file.name,
            downloads);
    log_.warn(fmt::format("{} of {} has a wrong checksum, so it is downloaded again", file.name, model_));
  }
  writing([&] { link(file); });
}

}  // namespace fsdp::hub
