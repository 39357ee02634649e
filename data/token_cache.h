#pragma once

#include <chrono>

#include "collectives/communicator.h"
#include "data/cache_folder.h"
#include "data/data_file.h"
#include "runtime/log.h"

namespace fsdp::data {

/// Turns text into tokens, piece by piece. Threads call encode() at the same time.
class Encoding {
 public:
  virtual ~Encoding() = default;

  /// Returns a hash of all that decides the tokens, but for the text.
  virtual uint64_t key() const = 0;
  /// Throws if the file cannot be cut up.
  virtual void check(const TextFile& /*file*/) const {}
  /// Returns the first offset from `from` on at which a piece may end.
  virtual size_t next_cut(const TextFile& file, size_t from) const = 0;
  /// Returns the bytes that stand for one piece. Those of all pieces, end to end, stand for the file.
  virtual std::string encode(const TextFile& file, size_t begin, size_t end) const = 0;
};

struct CacheOptions {
  Path folder;
  int threads = 1;
  bool writes = true;  // This must be true on at least one of the ranks that see the same folder.
  size_t piece_bytes = size_t{256} << 10;
  Logger log;
  int64_t limit_bytes = kDefaultCacheBytes;
};

/// Tells when a long task is due for a line in the log: after a few seconds, and then ever more rarely.
class Progress {
 public:
  bool is_due();
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count(); }

 private:
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  double logged_at_seconds_ = 0;
};

/// Serves the tokens of data files from the cache, and makes those that it lacks. Its calls are collective.
///
/// An entry is named by hashes of the stored file and of the encoding, so one that is there spares all unpacking and
/// converting. No job waits for another: at worst, two make the same entry. If the cache cannot be written, each rank
/// keeps temporary files instead.
class TokenCache {
 public:
  /// If there are `many_files`, the log does not follow each.
  TokenCache(Communicator& ranks, CacheOptions options, bool many_files = false)
      : ranks_(ranks), options_(std::move(options)), many_files_(many_files) {}

  /// Returns the encoded file. All ranks and their threads share the work, holding only a few pieces each at a time.
  /// The first few files of a single piece are just encoded, in memory.
  SharedBytes encode(const DataFile& file, const Encoding& encoding);
  /// Returns the contents of a file that are tokens already. One rank of each host unpacks them if they need it.
  SharedBytes contents(const DataFile& file);
  /// Evicts entries down to the limit, if any was added.
  void trim() const;

 private:
  /// Writes an entry's bytes to the file, which is null on the ranks that only take part.
  using Fill = std::function<void(const File*)>;

  Path path_of(const DataFile& file, uint64_t encoding_key) const;
  bool on_all_ranks(bool condition, std::string_view label) const;
  bool may_stay_in_memory(size_t bytes) const;
  /// Returns the contents if they lie in the file as they are, or if each rank can convert them in memory.
  std::optional<SharedBytes> at_hand(const DataFile& file);
  /// `entry` is what this rank has found at `path`.
  SharedBytes find_or_make(const Path& path, std::optional<SharedBytes> entry, const Fill& fill);
  void convert(const DataFile& file, const File* out) const;
  void encode_together(const TextFile& file, const Encoding& encoding, const File* out) const;

  Communicator& ranks_;
  CacheOptions options_;
  bool many_files_;
  bool added_ = false, unwritable_ = false;
  size_t uncached_bytes_ = 0;  // So much has been converted or encoded in memory.
};

}  // namespace fsdp::data
