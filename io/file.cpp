#include "io/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <utility>
#include <vector>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

std::string reason(int error) { return std::generic_category().message(error); }

int open_path(const Path& path, File::Mode mode) {
  switch (mode) {
    case File::Mode::kRead: return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A pipe must not hang us.
    case File::Mode::kUpdate: return open(path.c_str(), O_RDWR | O_CLOEXEC);
    case File::Mode::kCreate: return open(path.c_str(), O_RDWR | O_CLOEXEC | O_CREAT | O_TRUNC, 0666);
    default: return open(path.c_str(), O_RDWR | O_CLOEXEC | O_CREAT | O_EXCL, 0600);
  }
}

/// Some file systems cannot sync a folder, and there is nothing better to do on those.
void sync_entry(const Path& path) {
  const int descriptor = open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  const int error = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  require(error != EIO && error != ENOSPC && error != EDQUOT, "cannot write {}: {}", path.string(), reason(error));
}

void rename_entry(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return;
  const int error = errno;
  fail("cannot rename {} to {}: {}", from.string(), to.string(), reason(error));
}

/// Applies the rules of rename(2). An exchange lacks them, and would let a file displace a folder with all that is in
/// it.
void check_replaceable(const Path& from, const Path& to) {
  std::error_code unreadable;  // An unreadable entry counts as missing.
  const auto source = std::filesystem::status(from, unreadable);
  const auto target = std::filesystem::status(to, unreadable);
  require(exists(source), "cannot rename {} to {}: it does not exist", from.string(), to.string());
  require(!exists(target) || is_directory(source) == is_directory(target),
          "cannot replace {}: it is {}. Move it away, or choose another name", to.string(),
          is_directory(target) ? "a folder" : "not a folder");
}

}  // namespace

File::File(Path path, Mode mode) : File(std::move(path), -1) {
  writable_ = mode != Mode::kRead;
  descriptor_ = open_path(path_, mode);
  if (descriptor_ < 0) fail_to(writable_ ? "write" : "read", errno);
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to("examine", errno);
  require(writable_ || S_ISREG(status.st_mode), "cannot read {}: it is {}, and a regular file is needed",
          path_.string(), S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
}

File File::temporary(const Path& folder) {
  std::error_code error;
  const Path place = folder.empty() ? std::filesystem::temp_directory_path(error) : folder;
  require(!error, "there is no temporary folder: {}. Set TMPDIR to one", error.message());
  // Where the file system can, the file never has a name, so not even a kill leaves it behind.
  const int nameless = open(place.c_str(), O_RDWR | O_CLOEXEC | O_TMPFILE, 0600);
  const Path description = "a temporary file in " + place.string();
  if (nameless >= 0) return {description, nameless};
  std::string name = place / "fsdp-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  const int failure = errno;
  File file(description, descriptor);
  if (descriptor < 0) file.fail_to("write", failure);
  unlink(name.c_str());
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)), writable_(other.writable_) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::fail_to(std::string_view action, int error) const {
  std::string_view remedy;
  if (error == ENOENT) remedy = ". Check the path";
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) remedy = ". Free some space, or choose another place";
  if (error == EACCES || error == EROFS) remedy = ". Check its permissions, or choose another place";
  fail("cannot {} {}: {}{}", action, path_.string(), reason(error), remedy);
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to("examine", errno);
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read", errno);
    require(count > 0, "cannot read {}: it ends early, at byte {}", path_.string(), offset);
    to = to.subspan(count);
    offset += count;
  }
}

void File::write(int64_t offset, std::span<const std::byte> from) const {
  while (!from.empty()) {
    const ssize_t count = pwrite(descriptor_, from.data(), from.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write", errno);
    from = from.subspan(count);
    offset += count;
  }
}

void File::append(std::string_view text) const {
  const int64_t end = size();
  try {
    write(end, std::as_bytes(std::span(text)));
  } catch (const Error&) {
    [[maybe_unused]] const int result = ftruncate(descriptor_, end);  // The first error is the one to report.
    throw;
  }
}

void File::reserve(int64_t bytes) const {
  const int64_t held = size();
  if (bytes <= held) return;
  // Some file systems would fill up first and fail then, to the harm of everyone else who writes there.
  if (struct statfs system{}; fstatfs(descriptor_, &system) == 0 && system.f_blocks > 0) {
    const auto room = static_cast<int64_t>(system.f_bavail) * system.f_bsize;
    require(bytes - held <= room,
            "no space left for {}: it needs {} more, and {} is free. Free some space, or choose another place",
            path_.string(), format_bytes(bytes - held), format_bytes(room));
  }
  const int error = posix_fallocate(descriptor_, held, bytes - held);
  if (error != 0) fail_to("reserve space for", error);
}

bool File::in_memory() const {
  struct statfs system {};
  return fstatfs(descriptor_, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail_to("write", errno);
}

bool File::try_lock() const {
  // Any other failure means a file system without locks, where refusing to run would help nobody.
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool File::try_lock_shared() const { return flock(descriptor_, LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

Mapping File::map() const {
  Mapping mapping;
  const size_t bytes = mapping.size_ = size();
  if (bytes == 0) return mapping;
  void* data = mmap(nullptr, bytes, writable_ ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) fail_to("map", errno);
  mapping.data_.reset(static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); });
  return mapping;
}

bool present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

void write_file(const Path& path, std::string_view text) {
  const File file(path, File::Mode::kCreate);
  file.append(text);
  file.sync();
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  require(!error, "cannot make the folder {}: {}. Choose another place", path.string(), error.message());
}

void commit(const Path& from, const Path& to) {
  check_replaceable(from, to);
  sync_entry(from);
  Path old = from;
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) != 0) {
    // Either `to` is new, or the file system cannot exchange. Then a folder steps aside, and is whole at every moment.
    if (std::filesystem::is_directory(to)) {
      old += kSteppedAside;
      std::filesystem::remove_all(old);
      rename_entry(to, old);
    }
    rename_entry(from, to);
  }
  sync_entry(to.parent_path());
  std::error_code ignored;  // The commit stands even if the old contents cannot be removed.
  std::filesystem::remove_all(old, ignored);
}

uint64_t checksum(const File& file) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  if (state == nullptr) throw std::bad_alloc();
  XXH3_64bits_reset(state.get());
  std::vector<std::byte> buffer(size_t{256} << 10);
  for (int64_t done = 0, size = file.size(); done < size; done += std::ssize(buffer)) {
    const auto piece = std::span(buffer).first(std::min(std::ssize(buffer), size - done));
    file.read(done, piece);
    XXH3_64bits_update(state.get(), piece.data(), piece.size());
  }
  return XXH3_64bits_digest(state.get());
}

}  // namespace fsdp
