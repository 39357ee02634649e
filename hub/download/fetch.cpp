#include "hub/download/fetch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "fsdp/core/format.h"
#include "hub/download/cache_writer.h"
#include "hub/kept_files.h"
#include "hub/tokenizer_files.h"
#include "io/hub_cache.h"
#include "runtime/check.h"
#include "sharding/weights_writer.h"

namespace fsdp::hub {
namespace {

using models::kConfigFile;

constexpr size_t kMaxSmallFiles = 256;
constexpr int64_t kMaxWeightFileBytes = int64_t{1} << 40;

bool holds_weights(std::string_view name) { return name.ends_with(".safetensors"); }

int64_t size_limit(const std::string& name) {
  if (holds_weights(name)) return kMaxWeightFileBytes;
  if (name == kConfigFile || name == kWeightsIndexFile) return models::kMaxConfigBytes;
  return models::is_kept_file(name) ? models::kMaxKeptFileBytes : models::kMaxTokenizerFileBytes;
}

/// Tells the listener, or else the log, how far a download has come.
class Meter {
 public:
  Meter(const Order& order, int64_t held_bytes, int64_t total_bytes)
      : order_(order), held_bytes_(held_bytes), progress_{.model = order.name, .total_bytes = total_bytes} {}

  void report(int64_t bytes) {
    constexpr double kListenerSeconds = 0.1, kLogSeconds = 15;
    if (seconds() - last_report_ < (order_.options.listener ? kListenerSeconds : kLogSeconds)) return;
    last_report_ = seconds();
    const double rate = static_cast<double>(std::max<int64_t>(bytes - held_bytes_, 1)) / seconds();
    const double left = static_cast<double>(progress_.total_bytes - bytes) / rate;
    progress_.bytes = std::min(bytes, progress_.total_bytes - 1);
    progress_.summary = fmt::format("{} of {}, {}/s{}", format_bytes(bytes), format_bytes(progress_.total_bytes),
                                    format_bytes(static_cast<int64_t>(rate)),
                                    bytes > held_bytes_ ? fmt::format(", {} left", format_duration(left)) : "");
    if (order_.options.listener) return order_.options.listener(progress_);
    order_.log.info(fmt::format("downloading {}: {}", order_.name, progress_.summary));
  }

  void finish() {
    progress_.bytes = progress_.total_bytes;
    progress_.summary =
        fmt::format("{} in {}", format_bytes(progress_.bytes - held_bytes_), format_duration(seconds()));
    if (order_.options.listener) order_.options.listener(progress_);
    order_.log.info(fmt::format("downloaded {}: {}", order_.name, progress_.summary));
  }

 private:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

  const Order& order_;
  int64_t held_bytes_;
  DownloadProgress progress_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double last_report_ = 0;
};

/// The steps of one download, which all happen under the model's lock.
struct Download {
  RemoteFile describe(const std::string& name) const {
    RemoteFile file = remote.describe(listing.commit, name);
    require(file.bytes <= size_limit(name), "its {} has {}, which is past the limit of {}. Check that it is a model",
            name, format_bytes(file.bytes), format_bytes(size_limit(name)));
    return file;
  }

  void add_now(const std::string& name) const {
    if (!snapshot.has(name)) cache.add(remote, describe(name));
  }

  void add_config() const {
    const bool listed = listing.files.contains(kConfigFile);
    require(listed || (order.options.needs == Needs::kTokenizer && listing.files.contains(models::kTokenizerFile)),
            "it has no {}, so it may be an adapter or a GGUF file. Give the model that it was made from", kConfigFile);
    if (listed) add_now(kConfigFile);
  }

  std::vector<std::string> choose_weights() const {
    if (listing.files.contains(kWeightsFile)) return {kWeightsFile};
    require(listing.files.contains(kWeightsIndexFile),
            "it has no {}, and fsdp reads weights in no other format. Load it in transformers, and give the folder "
            "that save_pretrained writes",
            kWeightsFile);
    add_now(kWeightsIndexFile);
    std::vector<std::string> names;
    for (const Path& part : snapshot.weight_files()) {
      const std::string& name = names.emplace_back(part.filename());
      require(holds_weights(name) && listing.files.contains(name),
              "its {} names {}, which is not among its safetensors files. Tell the model's owner", kWeightsIndexFile,
              quote(name));
    }
    return names;
  }

  /// People edit the small files of a snapshot, so only weights are replaced, and only if they have another size.
  std::vector<RemoteFile> choose_missing_files() const {
    std::vector<std::string> names = choose_small_files(listing.files, order.options.needs);
    require(names.size() <= kMaxSmallFiles, "it has more than the limit of {} templates and licences", kMaxSmallFiles);
    if (order.options.needs == Needs::kWeights) std::ranges::copy(choose_weights(), std::back_inserter(names));
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      if (snapshot.has(name) && !holds_weights(name)) continue;
      RemoteFile file = describe(name);
      std::error_code missing;
      if (std::cmp_not_equal(file_size(snapshot.folder() / name, missing), file.bytes))
        files.push_back(std::move(file));
    }
    return files;
  }

  void add_all(const std::vector<RemoteFile>& files) const {
    if (files.empty()) return;
    int64_t total = 0, held = 0;
    for (const RemoteFile& file : files) {
      total += file.bytes;
      held += cache.held_bytes(file);
    }
    cache.require_room(total - held);
    order.log.info(fmt::format("downloading {} ({}, {}{}) to {}", order.name, counted(std::ssize(files), "file"),
                               format_bytes(total), held > 0 ? ", of which " + format_bytes(held) + " is there" : "",
                               hub_cache_folder().string()));
    Meter meter(order, held, total);
    int64_t others = held;  // The bytes that are there of all files but the current one.
    for (const RemoteFile& file : files) {
      others -= cache.held_bytes(file);
      cache.add(remote, file, [&](int64_t bytes) { meter.report(others + bytes); });
      others += file.bytes;
    }
    meter.finish();
  }

  const Order& order;
  RemoteModel& remote;
  const CacheWriter& cache;
  const Listing& listing;
  const Snapshot& snapshot;
};

Snapshot download(const Order& order, RemoteModel& remote, Listing listing) {
  const auto suffices = [&](const Snapshot& snapshot) {
    return !order.updates && snapshot.is_whole(order.options.needs);
  };
  Snapshot snapshot(repository_folder(order.name), listing.commit);
  const CacheWriter cache(order.name, order.log, order.poll, [&] { return suffices(snapshot); });
  const std::optional<std::string> main = cached_commit(order.name);
  // Processes that start together all take the commit of the first, even if the Hub has moved on between them.
  if (order.commit.empty() && !order.updates && main && *main != listing.commit && is_commit(*main)) {
    listing = remote.list(*main);
    snapshot = Snapshot(repository_folder(order.name), *main);
  }
  const Download steps{order, remote, cache, listing, snapshot};
  steps.add_config();
  cache.learn(snapshot, listing);
  // An interrupted download goes on at this commit. But a name keeps an earlier snapshot until its successor is whole.
  if (!main || !is_commit(*main)) cache.set_main(listing.commit);
  if (suffices(snapshot)) return snapshot;
  if (order.options.check && snapshot.has(kConfigFile)) order.options.check(models::read_config(snapshot.folder()));
  steps.add_all(steps.choose_missing_files());
  if (order.updates && main != listing.commit) cache.set_main(listing.commit);
  return snapshot;
}

std::optional<Snapshot> find_cached(const Order& order) {
  const std::optional<std::string> commit = order.commit.empty() ? cached_commit(order.name) : order.commit;
  return commit ? std::optional(Snapshot(repository_folder(order.name), *commit)) : std::nullopt;
}

/// A name that the cache does not know may as well be a mistyped path.
[[noreturn]] void fail_to_fetch(const Order& order, std::string_view reason) {
  require(order.updates || cached_commit(order.name), "the model {} is not a folder here, and cannot be downloaded: {}",
          quote(order.name), reason);
  fail("{} cannot be downloaded: {}", order.name, reason);
}

[[noreturn]] void refuse_offline(const Order& order, const std::optional<Snapshot>& cached) {
  const std::string remedy =
      fmt::format("Unset it, or run this where the Hub can be reached: {}", download_command(order.name));
  if (!cached) {
    fail_to_fetch(order, fmt::format("HF_HUB_OFFLINE is set, and the Hugging Face cache, {}, lacks it. {}",
                                     hub_cache_folder().string(), remedy));
  }
  fail("the download of {} is incomplete: {} is missing, and HF_HUB_OFFLINE is set. {}", order.name,
       cached->first_missing(order.options.needs).value().string(), remedy);
}

/// Whether a snapshot that is of use should be taken without a request.
bool is_settled(const Order& order, const Snapshot& snapshot) {
  if (is_offline()) return true;
  if (order.updates) return false;
  return !order.completes || !is_commit(snapshot.commit()) || snapshot.is_whole(order.options.needs) ||
         access(snapshot.folder().c_str(), W_OK) != 0;
}

}  // namespace

Snapshot fetch(const Order& order) {
  const std::optional<Snapshot> cached = find_cached(order);
  const bool usable = cached && !cached->first_missing(order.options.needs);
  if (usable && is_settled(order, *cached)) return *cached;
  if (is_offline()) refuse_offline(order, cached);

  const bool keeps_commit = cached && is_commit(cached->commit()) && (!order.updates || !order.commit.empty());
  std::optional<RemoteModel> remote;
  std::optional<Listing> listing;
  try {
    listing = remote.emplace(order.name, order.log, order.poll).list(keeps_commit ? cached->commit() : "main");
    return download(order, *remote, *listing);
  } catch (const Error& error) {
    // Until the Hub has listed its files, nothing says that a snapshot is out of date or lacks any.
    const bool unreachable = dynamic_cast<const Unreachable*>(&error) != nullptr;
    if (usable && listing && !order.updates) {
      fail_to_fetch(order, fmt::format("{}. With HF_HUB_OFFLINE=1 it is used as the cache has it", error.what()));
    }
    if (!usable || listing || (order.updates && !unreachable)) fail_to_fetch(order, error.what());
    order.log.warn(fmt::format("{} is used as the cache has it, since {}. With HF_HUB_OFFLINE=1 the Hub is not asked",
                               order.name, error.what()));
    return *cached;
  }
}

std::string choose_commit(const Order& order) {
  const std::optional<Snapshot> cached = find_cached(order);
  std::string known = cached ? cached->commit() : "";
  if (is_offline() || (cached && !order.updates)) return known;
  try {
    return RemoteModel(order.name, order.log, order.poll).list("main").commit;
  } catch (const Error& error) {
    if (!cached || dynamic_cast<const Unreachable*>(&error) == nullptr) fail_to_fetch(order, error.what());
    return known;
  }
}

}  // namespace fsdp::hub
