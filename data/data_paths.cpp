#include "data/data_paths.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "data/containers/compression.h"
#include "data/images/folder_listing.h"
#include "data/lower_case.h"
#include "data/splits.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool names_folder(const Path& path) {
  std::error_code unreadable;  // It then counts as a file, and opening it gives the reason.
  return std::filesystem::is_directory(path, unreadable);
}

/// Returns the one path that all the names of a file lead to.
Path real_path(const Path& path) {
  std::error_code unreadable;
  const Path real = std::filesystem::weakly_canonical(path, unreadable);
  return unreadable ? path : real;
}

bool is_glob(const Path& path) { return path.native().find_first_of("*?[") != std::string::npos && !present(path); }

/// Repositories, the datasets library and Spark put these files beside the data.
bool is_litter(const Path& file) {
  const std::string name = lower_case(file.filename());
  const bool is_note = is_among(name.substr(0, name.find('.')),
                                {"readme", "license", "licence", "copying", "notice", "citation", "changelog"});
  const bool is_cached_map = name.starts_with("cache-") && name.ends_with(".arrow");
  return (is_note && !has_data_extension(file)) || is_cached_map ||
         is_among(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
                         "dataset-metadata.json", "_success", "_metadata", "_common_metadata"});
}

/// Beside records or tokens, these are notes and tools. In a folder without any, they may be the text to train on.
bool is_accessory(const Path& file) {
  return is_among(lower_case(file.extension()),
                  {".md", ".py", ".pyc", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".pkl", ".log", ".lock", ".png",
                   ".jpg", ".jpeg", ".gif", ".svg", ".pdf"});
}

bool holds_run(const Path& folder) {
  return present(folder / "fsdp-run.json") || (present(folder / ".lock") && present(folder / "metrics.jsonl"));
}

/// The files under a folder or a glob.
class Listing {
 public:
  explicit Listing(const Path& given) {
    if (is_glob(given)) {
      add_matches({}, given.begin(), given.end());
      require(!files.empty() || !left_out.empty(), "no file matches {}. Check the pattern", given.string());
    } else {
      require(!holds_run(given),
              "{} is the folder of a run, whose own files are no data. Name the data files, or "
              "choose another --out",
              given.string());
      add(given);
    }
    const bool has_data = std::ranges::any_of(files, has_data_extension);
    const auto rest = std::ranges::stable_partition(
        files, [&](const Path& file) { return !is_litter(file) && !(has_data && is_accessory(file)); });
    left_out.insert(left_out.end(), rest.begin(), rest.end());
    files.erase(rest.begin(), rest.end());
    std::ranges::sort(files, {}, [](const Path& file) -> const std::string& { return file.native(); });
    files.erase(std::ranges::unique(files).begin(), files.end());
  }

  std::vector<Path> files, left_out;

 private:
  void add(const Path& path) {
    if (!names_folder(path)) return files.push_back(path);
    if (holds_run(path)) return left_out.push_back(path);
    if (!entered_.insert(real_path(path)).second) return;  // Links may form a loop.
    for (const auto& entry : list_folder(path)) add(entry.path());
  }

  /// Adds what the rest of a glob matches in `folder`. The part ** stands for any number of folders, but for no link.
  void add_matches(const Path& folder, Path::iterator part, const Path::iterator& end) {
    for (; part != end && part->empty(); ++part) {
    }
    if (part == end) return add(folder.empty() ? "." : folder);
    const auto rest = std::next(part);
    if (present(folder / *part)) return add_matches(folder / *part, rest, end);
    if (!names_folder(folder / ".")) return;
    if (*part == "**") add_matches(folder, rest, end);
    for (const auto& entry : list_folder(folder / ".")) {
      const Path name = entry.path().filename();
      if (*part != "**") {
        if (fnmatch(part->c_str(), name.c_str(), 0) == 0) add_matches(folder / name, rest, end);
      } else if (is_folder(entry) && !entry.is_symlink() && !holds_run(entry.path())) {
        add_matches(folder / name, part, end);
      }
    }
  }

  std::set<Path> entered_;
};

/// Repositories often have the same data in two containers, or both packed and unpacked.
void refuse_copies(const Path& given, std::span<const Path> files) {
  std::map<Path, const Path*> by_stem;
  for (const Path& file : files) {
    Path stem = without_compression_suffix(file);
    if (has_data_extension(file) || stem.extension() == ".txt") stem.replace_extension();
    const auto [other, is_new] = by_stem.emplace(stem, &file);
    if (is_new) continue;
    const Path glob = file.parent_path() / fmt::format("*{}", file.native().substr(stem.native().size()));
    fail("{} holds both {} and {}, which may be the same data twice. Give one kind, such as '{}'", given.string(),
         other->second->string(), file.string(), glob.string());
  }
}

/// Shards are named as in train-00002-of-00008.parquet. Taking only some may be meant, or be an unfinished download.
void warn_of_missing_shards(const Path& given, std::span<const Path> files, const Logger& log) {
  std::map<std::pair<Path, int64_t>, int64_t> present;  // The key is the start of their paths, and their stated number.
  for (const Path& file : files) {
    const std::string name = file.filename();
    const size_t of = name.rfind("-of-");
    int64_t stated = 0;
    if (of == std::string::npos || of == 0) continue;
    std::from_chars(name.data() + of + 4, name.data() + name.size(), stated);
    const size_t number = name.find_last_not_of("0123456789", of - 1) + 1;
    if (number < of) ++present[{file.parent_path() / name.substr(0, number), stated}];
  }
  for (const auto& [set, count] : present) {
    if (count >= set.second) continue;
    log.warn(fmt::format("{} has only {} of the {} shards {}*", given.string(), count, set.second, set.first.string()));
  }
}

std::vector<Path> expand(const Path& given, const Logger& log) {
  if (!is_glob(given) && !names_folder(given)) return {given};
  const Listing listing(given);
  const std::vector<Path>& files = listing.files;
  require(!files.empty(), "{} has no data files{}. Give a file, or a folder or a glob with some", given.string(),
          listing.left_out.empty() ? "" : ", only such as " + listing.left_out.front().string());
  const auto is_image = [](const Path& file) {
    return is_among(lower_case(file.extension()), {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp"});
  };
  if (const auto image = std::ranges::find_if(files, is_image); image != files.end()) {
    fail(
        "{} is a folder with images, such as {}, and a language model reads text. Give a model such as resnet18, or a "
        "glob for the texts",
        given.string(), image->string());
  }
  refuse_mixed_splits(given, files);
  refuse_copies(given, files);
  warn_of_missing_shards(given, files, log);
  if (const size_t count = listing.left_out.size(); count > 0) {
    log.info(fmt::format("leaving out {}{}, which {} not data", listing.left_out.front().string(),
                         count > 1 ? fmt::format(" and {} more", count - 1) : "", count > 1 ? "are" : "is"));
  }
  return files;
}

}  // namespace

bool has_data_extension(const Path& file) {
  return is_among(lower_case(without_compression_suffix(file).extension()),
                  {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".npy", ".bin"});
}

std::vector<std::string> find_data_files(std::span<const Path> paths, const Logger& log) {
  std::vector<std::string> files;
  std::map<Path, size_t> places;
  for (const Path& path : paths) {
    for (const Path& file : expand(path, log)) {
      const auto [earlier, is_new] = places.emplace(real_path(file), files.size());
      files.push_back(file);
      require(is_new, "{} is given twice{}. Give each file once", files[earlier->second],
              files[earlier->second] == files.back() ? "" : fmt::format(", also as {}", files.back()));
    }
  }
  // Files that are named one by one may be meant, but a shell makes such a list of a glob too.
  try {
    if (paths.size() > 1) refuse_mixed_splits("the data", std::vector<Path>(files.begin(), files.end()));
  } catch (const Error& error) {
    log.warn(error.what());
  }
  return files;
}

void require_apart(std::span<const Path> training, std::span<const Path> validation) {
  if (std::ranges::equal(training, validation)) return;  // Whoever asks for this wants the score on the training data.
  std::set<Path> held_out;
  for (const std::string& file : find_data_files(validation, {})) held_out.insert(real_path(file));
  for (const Path& path : training) {
    if (held_out.empty()) return;
    for (const Path& file : expand(path, {})) {
      require(file == path || !held_out.contains(real_path(file)),
              "--data {} takes in {}, which --val-data names too. Give a glob that leaves it out, or move it",
              path.string(), file.string());
    }
  }
}

}  // namespace fsdp::data
