#include "data/shared_bytes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "runtime/check.h"

namespace fsdp::data {

/// Follows the file itself, and not its name: renaming another file over it leaves the mapped bytes as they are.
struct SharedBytes::Watched {
  explicit Watched(const Path& from) : path(from), absolute(std::filesystem::absolute(from)) {
    require(fstat(descriptor, &at_first) == 0, "cannot examine {} any more. Check that it is still there",
            path.string());
    // Thousands of shards would use up the process's descriptors, which are handed out from the lowest on.
    if (descriptor > sysconf(_SC_OPEN_MAX) / 4) close(std::exchange(descriptor, -1));
  }
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched() {
    if (descriptor >= 0) close(descriptor);
  }

  /// Without a descriptor, the file is followed for as long as it has its name.
  bool has_changed() const {
    struct stat now {};
    if (descriptor >= 0) {
      require(fstat(descriptor, &now) == 0, "cannot examine {} any more. Check that it is still there", path.string());
    } else if (stat(absolute.c_str(), &now) != 0 || now.st_ino != at_first.st_ino) {
      return false;
    }
    return now.st_size != at_first.st_size || now.st_mtim.tv_sec != at_first.st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != at_first.st_mtim.tv_nsec;
  }

  Path path, absolute;
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat at_first {};
};

SharedBytes SharedBytes::open(const Path& path, int64_t most_to_copy) {
  const File file(path, File::Mode::kRead);
  const auto watched = std::make_shared<const Watched>(path);
  SharedBytes mapped(file.map());
  mapped.watched_ = watched;
  if (std::ssize(mapped.bytes()) > most_to_copy) return mapped;

  std::vector<std::byte> copy(mapped.size());
  file.read(0, copy);
  mapped.require_unchanged();
  return adopt(std::move(copy));
}

void SharedBytes::require_unchanged() const {
  if (!watched_) return;
  require(!watched_->has_changed(),
          "{} was written to while it was in use. Put the earlier contents back, or start a new run on the new ones",
          watched_->path.string());
}

}  // namespace fsdp::data
