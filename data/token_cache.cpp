#include "data/token_cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr uint64_t kFormatVersion = 4;  // Raise this when any container or encoding comes to give other bytes.
constexpr size_t kPiecesPerThread = 4, kMostUncachedPieces = 16;

/// Piece i lies between cuts i and i + 1. If several fail, the error is the first one's.
std::string encode_pieces(const TextFile& file, const Encoding& encoding, std::span<const size_t> cuts, int threads) {
  std::vector<std::packaged_task<std::string()>> pieces;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    pieces.emplace_back([&, i] { return encoding.encode(file, cuts[i], cuts[i + 1]); });
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pieces.size(); i = next++) pieces[i]();
  };
  {
    std::vector<std::jthread> others;
    while (others.size() + 1 < std::min<size_t>(threads, pieces.size())) others.emplace_back(work);
    work();
  }
  std::string encoded;
  for (auto& piece : pieces) encoded += piece.get_future().get();
  return encoded;
}

int32_t most_of_any_rank(Communicator& ranks, int32_t value, std::string_view label) {
  std::array most{value};
  ranks.all_reduce(Tensor::borrow(most), Reduction::kMax, label).wait();
  return most[0];
}

/// Appends what is produced to a file, in blocks, and calls `after_block` for each.
void spool(const Producer& produce, const File& file, const std::function<void()>& after_block) {
  constexpr size_t kBlockBytes = size_t{1} << 20;
  std::string block;
  produce([&](std::string_view piece) {
    block += piece;
    if (block.size() < kBlockBytes) return;
    file.append(block);
    block.clear();
    after_block();
  });
  file.append(block);
}

/// Removes an entry at the end of a scope, by when this rank has unmapped it. The last of its users succeeds.
struct PassingEntry {
  ~PassingEntry() {
    if (!path.empty()) remove_unless_used(path);
  }

  Path path;
};

}  // namespace

bool Progress::is_due() {
  const double now = seconds();
  if (now - logged_at_seconds_ < std::clamp(now / 5, 2.0, 60.0)) return false;
  logged_at_seconds_ = now;
  return true;
}

SharedBytes TokenCache::encode(const DataFile& file, const Encoding& encoding) {
  const Path path = path_of(file, encoding.key());
  std::optional<SharedBytes> entry = open_entry(path);
  if (!on_all_ranks(entry.has_value(), "tokens cached")) {
    PassingEntry converted;
    std::optional<SharedBytes> contents = at_hand(file);
    if (!contents) {
      if (!path.empty()) converted.path = Path(path).replace_extension(kConvertedExtension);
      contents = find_or_make(converted.path, open_entry(converted.path), [&](const File* out) { convert(file, out); });
    }
    const TextFile text = file.as_text(*contents);
    encoding.check(text);
    if (const size_t size = contents->size(); may_stay_in_memory(size)) {
      uncached_bytes_ += size;
      return SharedBytes::adopt(encoding.encode(text, 0, size));
    }
    entry = find_or_make(path, entry, [&](const File* out) { encode_together(text, encoding, out); });
  }
  if (!many_files_ && !unwritable_) {
    options_.log.info(fmt::format("the tokens of {} are cached in {}", file.name(), path.string()));
  }
  return *entry;
}

SharedBytes TokenCache::contents(const DataFile& file) {
  if (const std::optional<SharedBytes> contents = at_hand(file)) return *contents;
  const Path path = path_of(file, 0);
  return find_or_make(path, open_entry(path), [&](const File* out) { convert(file, out); });
}

void TokenCache::trim() const {
  if (!added_ || !options_.writes) return;
  if (const int64_t bytes = trim_cache(options_.folder, options_.limit_bytes); bytes > options_.limit_bytes) {
    options_.log.info(
        fmt::format("the cache keeps {} of tokens that are in use, past its limit of {}, which "
                    "FSDP_CACHE_LIMIT sets",
                    format_bytes(bytes), format_bytes(options_.limit_bytes)));
  }
}

Path TokenCache::path_of(const DataFile& file, uint64_t encoding_key) const {
  const std::string of_file = fmt::format("{:016x}", derive_key(file.key(), kFormatVersion));
  const std::string of_encoding = fmt::format("{:016x}", encoding_key);
  require_agreement(ranks_, "the data", "hash " + of_file);
  require_agreement(ranks_, "the tokenizer", "hash " + of_encoding);
  return options_.folder.empty() ? Path()
                                 : options_.folder / fmt::format("{}-{}{}", of_file, of_encoding, kTokensExtension);
}

bool TokenCache::on_all_ranks(bool condition, std::string_view label) const {
  return most_of_any_rank(ranks_, condition ? 0 : 1, label) == 0;
}

bool TokenCache::may_stay_in_memory(size_t bytes) const {
  return bytes <= options_.piece_bytes && uncached_bytes_ < kMostUncachedPieces * options_.piece_bytes;
}

std::optional<SharedBytes> TokenCache::at_hand(const DataFile& file) {
  if (std::optional<SharedBytes> contents = file.contents_in_place()) return contents;
  if (file.is_packed() || !may_stay_in_memory(file.stored().size())) return {};
  uncached_bytes_ += file.stored().size();
  return DataFile::keep_in_memory([&](const Writer& write) { file.convert(DataFile::keep_in_memory, write); });
}

SharedBytes TokenCache::find_or_make(const Path& path, std::optional<SharedBytes> entry, const Fill& fill) {
  if (on_all_ranks(entry.has_value(), "entry found")) return *entry;
  std::optional<Draft> draft;
  std::optional<std::string> failure;
  try {
    require(!path.empty(), "there is no home folder");
    if (!entry && options_.writes) draft.emplace(path);
  } catch (const Error& error) {
    failure = error.what();
  }
  if (const auto complaint = first_complaint(ranks_, failure, "the cache is writable")) {
    if (!std::exchange(unwritable_, true)) {
      options_.log.warn(fmt::format(
          "tokens are kept for this job only, as the cache is out of reach: {}. FSDP_CACHE sets where they are cached",
          complaint->describe()));
    }
    const File temporary = File::temporary();
    fill(&temporary);
    return SharedBytes(temporary.map());
  }
  fill(draft ? &draft->file() : nullptr);
  if (draft) draft->commit();
  added_ = true;
  ranks_.barrier("entry written");
  together(ranks_, "entry opened", [&] {
    if (!entry) entry = open_entry(path);
    require(entry.has_value(), "{} is gone. Give the ranks of a host the same FSDP_CACHE, and run again",
            path.string());
  });
  return *entry;
}

/// The ranks that convert tell the others at every block that they are still at it, so that no rank waits for long.
void TokenCache::convert(const DataFile& file, const File* out) const {
  std::optional<std::string> failure;
  Progress progress;
  const auto after_block = [&] {
    on_all_ranks(false, "converted");
    if (progress.is_due()) {
      options_.log.info(fmt::format("unpacking {}, for {} so far", file.name(), format_duration(progress.seconds())));
    }
  };
  // The cache is on a disk with room, which the system's temporary folder need not be.
  const auto scratch = [&](const Producer& produce) {
    const File step = File::temporary(unwritable_ ? Path() : options_.folder);
    spool(produce, step, after_block);
    return SharedBytes(step.map());
  };
  try {
    if (out != nullptr) spool([&](const Writer& write) { file.convert(scratch, write); }, *out, after_block);
    file.stored().require_unchanged();  // Otherwise the entry would hold other bytes than its name says.
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    failure = error.what();
  }
  while (!on_all_ranks(true, "converted")) {
  }
  if (const auto complaint = first_complaint(ranks_, failure, "converted without fault")) throw Error(complaint->text);
}

/// Works in rounds, so that no rank waits for long, and needs no folder that all hosts share.
void TokenCache::encode_together(const TextFile& file, const Encoding& encoding, const File* out) const {
  const size_t size = file.text().size();
  const size_t share = kPiecesPerThread * most_of_any_rank(ranks_, options_.threads, "threads to tokenize");
  Progress progress;
  for (size_t done = 0; done < size;) {
    std::vector<size_t> cuts{done};
    while (cuts.size() <= share * ranks_.size() && done < size) {
      done = encoding.next_cut(file, std::min(done + options_.piece_bytes, size));
      cuts.push_back(done);
    }
    const auto first_of = [&](int rank) { return (cuts.size() - 1) * rank / ranks_.size(); };
    const std::span mine(&cuts[first_of(ranks_.rank())], &cuts[first_of(ranks_.rank() + 1)] + 1);
    const std::string encoded = encode_pieces(file, encoding, mine, options_.threads);
    file.contents.require_unchanged();  // Otherwise the entry would hold other tokens than its name says.
    for (int root = 0; root < ranks_.size(); ++root) {
      const std::string part = broadcast_text(ranks_, root == ranks_.rank() ? encoded : "", root, "tokens");
      if (out != nullptr) out->append(part);
    }

    if (!progress.is_due() && (done < size || many_files_)) continue;
    options_.log.info(fmt::format("tokenizing {}: {}% of {}, at {:.1f} MB/s", file.name, 100 * done / size,
                                  format_bytes(static_cast<int64_t>(size)),
                                  static_cast<double>(done) / progress.seconds() / 1e6));
  }
}

}  // namespace fsdp::data
