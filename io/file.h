// Files, with errors that name the path and the reason.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace fsdp {

using Path = std::filesystem::path;

/// A file's bytes in memory, valid while any copy of this lives.
class Mapping {
 public:
  Mapping() = default;
  std::span<std::byte> bytes() const { return {data_.get(), size_}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }

 private:
  friend class File;
  std::shared_ptr<std::byte> data_;
  size_t size_ = 0;
};

class File {
 public:
  enum class Mode : uint8_t {
    kRead,       // An existing regular file.
    kUpdate,     // An existing file, to read and write.
    kCreate,     // A file that is made, or emptied if it exists.
    kCreateNew,  // A file that is made for this user alone, and must not exist.
  };

  File(Path path, Mode mode);
  /// A file without a name in `folder`, by default the system's temporary one. It vanishes with its last user.
  static File temporary(const Path& folder = {});

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const Path& path() const { return path_; }
  int64_t size() const;

  /// Fills `to`, or throws if the file ends first.
  void read(int64_t offset, std::span<std::byte> to) const;
  void write(int64_t offset, std::span<const std::byte> from) const;
  /// Writes at the end: all of `text`, or after a failure none of it.
  void append(std::string_view text) const;
  /// Claims space for the first `bytes` now, so that a full device is an error here and not at some later write.
  void reserve(int64_t bytes) const;
  /// True on a file system such as tmpfs, where a file takes as much memory as its contents.
  bool in_memory() const;
  /// Returns once the contents are on the disk.
  void sync() const;
  /// Takes a lock that lasts until this file is closed or the process ends. Returns false if another holds the lock.
  bool try_lock() const;
  /// Takes a lock that others may share, and that a mapping of this file prolongs. It fails only against try_lock().
  bool try_lock_shared() const;

  /// Maps the whole file, shared, and writable unless it was opened to read.
  Mapping map() const;

 private:
  File(Path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  [[noreturn]] void fail_to(std::string_view action, int error) const;

  Path path_;
  int descriptor_;
  bool writable_ = true;
};

/// Whether there is an entry of that name. A dangling link counts: it is a download that is incomplete, not a file that
/// was left out.
bool present(const Path& path);

/// Writes `text` as the whole of a file, and syncs it.
void write_file(const Path& path, std::string_view text);

/// Makes a folder and its parents, where they are missing.
void make_folder(const Path& path);

/// Gives the finished file or folder `from` the name `to` in one step, durably, and removes what had that name.
/// Only a file replaces a file, and only a folder a folder. Where the file system cannot exchange two folders, the old
/// one is for a moment named `from` with kSteppedAside after it.
void commit(const Path& from, const Path& to);
inline constexpr std::string_view kSteppedAside = ".old";

/// Returns XXH3's 64 bits of the file, as `xxhsum -H3` prints them. It reads the file in bounded memory.
uint64_t checksum(const File& file);

}  // namespace fsdp
