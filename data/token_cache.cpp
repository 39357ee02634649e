#include "data/token_cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "collectives/agreement.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr uint64_t kFormatVersion = 3;  // Raise this when any encoding comes to give other bytes.
constexpr size_t kPiecesPerThread = 4;

/// Returns nothing if the entry is missing or damaged.
std::optional<SharedBytes> open_entry(const Path& path) {
  std::error_code missing;
  if (!fs::is_regular_file(path, missing)) return {};
  const SharedBytes entry(File(path, File::Mode::kRead).map());
  uint64_t checksum = 0;
  if (entry.size() < sizeof checksum) return {};
  const SharedBytes contents = entry.slice(0, entry.size() - sizeof checksum);
  std::memcpy(&checksum, entry.bytes().data() + contents.size(), sizeof checksum);
  return checksum == derive_key(0, contents.text()) ? std::optional(contents) : std::nullopt;
}

/// An entry under a name of its own, which is removed unless it is committed.
class Draft {
 public:
  explicit Draft(const Path& entry) : entry_(entry), file_(create(entry)) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove(file_.path(), ignored);
  }

  const File& file() const { return file_; }

  void commit() const {
    const uint64_t checksum = derive_key(0, file_.map().text());
    file_.write(file_.size(), std::as_bytes(std::span(&checksum, 1)));
    file_.sync();
    // Another job's entry stays, since on a network file system its readers would lose it.
    if (!open_entry(entry_)) fsdp::commit(file_.path(), entry_);
  }

 private:
  static File create(const Path& entry) {
    make_folder(entry.parent_path());
    remove_abandoned(entry.parent_path());
    return {fmt::format("{}.{:08x}.partial", entry.string(), std::random_device()()), File::Mode::kCreate};
  }

  /// A job that is killed leaves its draft behind. A live one writes to its own all the time.
  static void remove_abandoned(const Path& folder) {
    std::error_code ignored;
    const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(1);
    for (const auto& each : fs::directory_iterator(folder, ignored)) {
      if (each.path().extension() == ".partial" && each.last_write_time(ignored) < long_ago) fs::remove(each, ignored);
    }
  }

  Path entry_;
  File file_;
};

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

/// Works in rounds, so that no rank waits for long, and needs no folder that all hosts share. `out` may be null.
void encode_together(const TextFile& file, const Encoding& encoding, Communicator& ranks, const CacheOptions& options,
                     const File* out) {
  const size_t size = file.text().size();
  const size_t share = kPiecesPerThread * most_of_any_rank(ranks, options.threads, "threads to tokenize");
  const auto started = Clock::now();
  double logged_at_seconds = 0;
  for (size_t done = 0; done < size;) {
    std::vector<size_t> cuts{done};
    while (cuts.size() <= share * ranks.size() && done < size) {
      done = encoding.next_cut(file, std::min(done + options.piece_bytes, size));
      cuts.push_back(done);
    }
    const auto first_of = [&](int rank) { return (cuts.size() - 1) * rank / ranks.size(); };
    const std::span mine(&cuts[first_of(ranks.rank())], &cuts[first_of(ranks.rank() + 1)] + 1);
    const std::string encoded = encode_pieces(file, encoding, mine, options.threads);
    file.contents.require_unchanged();  // Otherwise the entry would hold other tokens than its name says.
    for (int root = 0; root < ranks.size(); ++root) {
      const std::string part = broadcast_text(ranks, root == ranks.rank() ? encoded : "", root, "tokens");
      if (out != nullptr) out->append(part);
    }

    const double seconds = std::chrono::duration<double>(Clock::now() - started).count();
    if (done < size && seconds - logged_at_seconds < std::clamp(seconds / 5, 2.0, 60.0)) continue;
    logged_at_seconds = seconds;
    options.log.info(fmt::format("tokenizing {}: {}% of {}, at {:.1f} MB/s", file.name, 100 * done / size,
                                 format_bytes(static_cast<int64_t>(size)), static_cast<double>(done) / seconds / 1e6));
  }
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

SharedBytes encode_cached(const TextFile& file, const Encoding& encoding, Communicator& ranks,
                          const CacheOptions& options) {
  const std::string text_key = fmt::format("{:016x}", derive_key(kFormatVersion, file.text()));
  const std::string encoding_key = fmt::format("{:016x}", encoding.key());
  require_agreement(ranks, "the data", "hash " + text_key);
  require_agreement(ranks, "the tokenizer", "hash " + encoding_key);
  if (file.text().size() <= options.piece_bytes) {
    encoding.check(file);
    return SharedBytes::adopt(encoding.encode(file, 0, file.text().size()));
  }

  const Path path = options.folder / fmt::format("{}-{}.tokens", text_key, encoding_key);
  std::optional<SharedBytes> entry = options.folder.empty() ? std::nullopt : open_entry(path);
  if (most_of_any_rank(ranks, entry ? 0 : 1, "tokens cached") != 0) {
    encoding.check(file);
    std::optional<Draft> draft;
    std::optional<std::string> unwritable;
    try {
      require(!options.folder.empty(), "there is no home folder");
      if (!entry && options.writes) draft.emplace(path);
    } catch (const Error& error) {
      unwritable = error.what();
    }
    if (const auto complaint = first_complaint(ranks, unwritable, "the cache is writable")) {
      options.log.warn(
          fmt::format("the tokens of {} are kept for this job only, as the cache is out of reach: {}. "
                      "FSDP_CACHE sets where tokens are cached",
                      file.name, complaint->describe()));
      const File temporary = File::temporary();
      encode_together(file, encoding, ranks, options, &temporary);
      return SharedBytes(temporary.map());
    }
    encode_together(file, encoding, ranks, options, draft ? &draft->file() : nullptr);
    if (draft) draft->commit();
    ranks.barrier("tokens written");
    entry = open_entry(path);
    require(entry.has_value(), "{} is gone. Give the ranks of a host the same FSDP_CACHE, and run again",
            path.string());
  }
  options.log.info(fmt::format("the tokens of {} are cached in {}", file.name, path.string()));
  return *entry;
}

}  // namespace fsdp::data
