#pragma once

#include "collectives/communicator.h"
#include "data/text_file.h"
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
};

/// Returns a folder in $FSDP_CACHE, or else in the user's cache. The path is empty if the environment names neither.
Path default_cache_folder();

/// Maps the encoded file from the cache. If it is not there, all ranks and their threads share the work, holding
/// only a few pieces each at a time. A file of one piece is just encoded, in memory. If the cache cannot be
/// written, each rank keeps the tokens in a temporary file. Collective.
///
/// An entry is named by the hashes of the text and the encoding, appears whole or not at all, and ends with a checksum.
/// Jobs need no lock: at worst, two make the same entry.
SharedBytes encode_cached(const TextFile& file, const Encoding& encoding, Communicator& ranks,
                          const CacheOptions& options);

}  // namespace fsdp::data
