#include "data/shared_bytes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "runtime/check.h"

namespace fsdp::data {

/// Follows the file itself, and not its name: renaming another file over it leaves the mapped bytes as they are.
struct SharedBytes::Watched {
  explicit Watched(Path from) : path(std::move(from)) {}
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched() { close(descriptor); }

  std::array<int64_t, 3> size_and_time() const {
    struct stat status {};
    require(fstat(descriptor, &status) == 0, "cannot examine {} any more. Check that it is still there", path.string());
    return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  Path path;
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  std::array<int64_t, 3> at_first = size_and_time();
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
  require(watched_->size_and_time() == watched_->at_first,
          "{} was written to while it was in use. Put the earlier contents back, or start a new run on the new ones",
          watched_->path.string());
}

}  // namespace fsdp::data
