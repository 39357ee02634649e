// A model's repository on the Hub. Whatever the server says is checked here, before any of it becomes a path.
#pragma once

#include <set>

#include "hub/download/connection.h"
#include "io/file.h"

namespace fsdp::hub {

struct Listing {
  std::string commit;
  /// The paths whose parts are all plain names. Any others are left out.
  std::set<std::string> files;
};

struct RemoteFile {
  std::string commit, name;
  /// The SHA-256 of an LFS file, or git's SHA-1 of any other. It is also the name of the file's blob in the cache.
  std::string etag;
  int64_t bytes = 0;
};

/// Whether `text` is a commit's full hash.
bool is_commit(std::string_view text);

class RemoteModel {
 public:
  /// `poll` is called at least once a second, and may throw to end the work.
  RemoteModel(const std::string& name, const Logger& log, const std::function<void()>& poll);

  /// `revision` is "main" or a commit.
  Listing list(const std::string& revision);
  RemoteFile describe(const std::string& commit, const std::string& name);

  /// Gets what `draft` lacks of the file, and calls `write` with each piece and its offset.
  void transfer(const RemoteFile& file, const File& draft, const std::function<void(int64_t, std::string_view)>& write);
  /// Whether `draft` has the file's checksum.
  bool verify(const RemoteFile& file, const File& draft) const;

 private:
  std::string path_of(const std::string& commit, const std::string& name) const;

  std::string name_;
  std::function<void()> poll_;
  Connection connection_;
};

}  // namespace fsdp::hub
