#include "data/splits.h"

#include <algorithm>
#include <map>
#include <optional>

#include "data/data_paths.h"
#include "data/lower_case.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

/// A word in a file's path that names its split.
struct SplitWord {
  bool held_out() const { return preference < std::ssize(kHeldOutNames); }

  int64_t preference;  // This is the word's place in kHeldOutNames, or past the end for training.
  bool leads;          // Its part of the path starts with it.
  Path glob;           // This matches the split's files in the same place.
};

/// Looks at the file's name first, and then at its folders below the first `shared` parts of the path.
std::optional<SplitWord> find_split_word(Path path, int64_t shared) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  for (bool is_file = true; std::distance(path.begin(), path.end()) > shared; is_file = false) {
    const std::string name = path.filename(), lower = lower_case(name);
    std::optional<SplitWord> found;
    // The last word counts, as in train_test_split-val.jsonl.
    for (size_t at = 0, end = 0; (at = lower.find_first_of(kLetters, end)) != lower.npos;) {
      end = std::min(lower.find_first_not_of(kLetters, at), lower.size());
      std::string word = lower.substr(at, end - at);
      for (const std::string_view suffix : {"set", "data"}) {
        if (word.ends_with(suffix)) word.resize(word.size() - suffix.size());
      }
      const int64_t preference = std::ranges::find(kHeldOutNames, word) - kHeldOutNames.begin();
      if (preference == std::ssize(kHeldOutNames) && std::ranges::count(kTrainingNames, word) == 0) continue;
      // The character before the word keeps *val* from matching interval.
      const std::string pattern =
          at == 0 ? fmt::format("{}*", name.substr(0, end)) : fmt::format("*{}*", name.substr(at - 1, end - at + 1));
      found = {preference, at == 0, is_file ? path.parent_path() / pattern : path};
    }
    if (found) return found;
    path = path.parent_path();
  }
  return {};
}

/// Puts * in the place of each folder in which two globs differ, as en/train* and fr/train* do.
Path merge_globs(const Path& first, const Path& second) {
  if (first.filename() != second.filename()) return first;
  if (std::distance(first.begin(), first.end()) != std::distance(second.begin(), second.end())) return first;
  Path merged;
  for (auto one = first.begin(), other = second.begin(); one != first.end(); ++one, ++other) {
    merged /= *one == *other ? *one : "*";
  }
  return merged;
}

int64_t count_shared_parts(std::span<const Path> files) {
  const Path& first = files.front();
  int64_t shared = std::distance(first.begin(), first.end());
  for (const Path& file : files) {
    shared = std::min(shared, std::distance(first.begin(), std::ranges::mismatch(first, file).in1));
  }
  return shared;
}

}  // namespace

void refuse_mixed_splits(const Path& given, std::span<const Path> files) {
  const int64_t shared = count_shared_parts(files);
  struct SplitFiles {
    Path first, glob;
  };
  std::map<int64_t, SplitFiles> splits;  // Their preference is the key, so training comes last.
  const Path* unmarked = nullptr;
  bool surely_a_split = false;
  for (const Path& file : files) {
    if (const std::optional<SplitWord> word = find_split_word(file, shared)) {
      SplitFiles& split = splits.emplace(word->preference, SplitFiles{file, word->glob}).first->second;
      split.glob = merge_globs(split.glob, word->glob);
      // Among documents, blood-test.txt is just another.
      surely_a_split |= word->held_out() && (word->leads || has_data_extension(file));
    } else if (unmarked == nullptr) {
      unmarked = &file;
    }
  }
  const auto training = splits.extract(std::ssize(kHeldOutNames));
  if (splits.empty()) return;
  const SplitFiles& held_out = splits.begin()->second;
  if (training) {
    fail(
        "{} holds several splits, such as {} and {}. Give one of them: --data '{}' to train on, and --val-data '{}' to "
        "validate on",
        given.string(), training.mapped().first.string(), held_out.first.string(), training.mapped().glob.string(),
        held_out.glob.string());
  }
  if (unmarked != nullptr && surely_a_split) {
    fail(
        "{} holds {}, which is named as a validation or test split, beside other files. Give those by themselves, as "
        "in --data '{}', or move that file",
        given.string(), held_out.first.string(), unmarked->string());
  }
}

}  // namespace fsdp::data
